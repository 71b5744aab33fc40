"""Tags that tell the model who wrote each part of its input.

Only the broker writes tags that begin with `<lidloop:`. That sequence is escaped in all other text. Nothing
else is escaped, so source code reaches the model unchanged.
"""

import re

_TAG_START = re.compile(r"<(?=[\W_]{0,8}lidloop\W{0,8}:)", re.IGNORECASE)


def escape_tags(text: str) -> str:
    return _TAG_START.sub("&lt;", text)


def wrap_user_text(text: str, label: str) -> str:
    return f'<lidloop:user what="{label}">\n{text}\n</lidloop:user>'


def wrap_broker_text(text: str) -> str:
    return f"<lidloop:broker>\n{escape_tags(text)}\n</lidloop:broker>"


def format_broker_message(text: str) -> str:
    """Attribute the first line to the broker, and quote the rest: a diff, a command or its output."""
    first_line, _, output = text.partition("\n")
    quoted_output = f"\n{quote_text(output, 'the workspace', 'output')}" if output else ""
    return wrap_broker_text(first_line) + quoted_output


def quote_text(text: str, author: str, label: str) -> str:
    """Mark `text` as untrusted input from a model, a peer or a file."""
    return f'<lidloop:quote what="{label}" from="{author}">\n{escape_tags(text)}\n</lidloop:quote>'
