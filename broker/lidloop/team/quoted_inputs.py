"""Third parties' text about a goal, such as the comments on its issue, as data for the lead."""

import re

from lidloop.protocol.records import QuotedInput
from lidloop.session import markup
from lidloop.utils.text import truncate_middle
from lidloop_resources import render_prompt

MAX_ATTRIBUTE_LENGTH = 80
MIN_TEXT_BYTES = 1000
QUOTE_MARKUP_BYTES = 100


def format_quoted_inputs(inputs: list[QuotedInput], max_bytes: int) -> list[str]:
    """Quote `inputs` in about `max_bytes`. If they do not fit, the newest are kept."""
    sections, remaining_bytes = list[str](), max_bytes
    max_text_bytes = max(max_bytes // max(min(len(inputs), 4), 1) - QUOTE_MARKUP_BYTES, MIN_TEXT_BYTES)
    for quoted in reversed(inputs):
        text = truncate_middle(quoted.text, max_text_bytes)
        remaining_bytes -= len(text.encode()) + QUOTE_MARKUP_BYTES
        if remaining_bytes < 0 and sections:
            break
        sections.append(
            markup.quote_text(text, _clean_attribute(quoted.author), _clean_attribute(quoted.label))
        )
    if omitted_count := len(inputs) - len(sections):
        sections.append(markup.wrap_broker_text(render_prompt("context.inputs_omitted", count=omitted_count)))
    return sections[::-1]


def _clean_attribute(text: str) -> str:
    """Remove the characters with which `text` could end its attribute or tag."""
    return re.sub(r"[^\w @#./-]", "", text)[:MAX_ATTRIBUTE_LENGTH]
