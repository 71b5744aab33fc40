"""The message of the commit that a proven result becomes."""

import textwrap

from lidloop.goal.store import GoalStore
from lidloop.utils.text import sanitize_text
from lidloop.workspace.git.followup_base import FollowupBase

MAX_LINE_LENGTH = 72


def select_commit_message(store: GoalStore, base: FollowupBase | None, summary: str) -> str | None:
    """Return the lead's message or one that is made from `summary`. None keeps a team's commit per task."""
    message = sanitize_text(store.internal_state.commit_message).strip()
    if base and base.conflict_message:  # the commit also has the changes that conflicted
        is_rebase_only = not message or not store.get_active_corrections()
        return base.conflict_message if is_rebase_only else f"{base.conflict_message}\n\n{message}"
    if message:
        subject, _, body = message.partition("\n")
        return f"{subject.strip()}\n\n{body.strip('\n')}".strip()
    if not store.settings.is_solo:
        return None
    corrections = store.get_active_corrections()
    request = corrections[-1].text if base and corrections else store.contract.outcome
    first_line = sanitize_text(request).strip().partition("\n")[0].lstrip("# ").rstrip(".")
    subject = textwrap.shorten(first_line, MAX_LINE_LENGTH, placeholder="…") or store.title
    lines = sanitize_text(summary).strip().splitlines()
    body = "\n".join(
        textwrap.fill(line, MAX_LINE_LENGTH, break_long_words=False, break_on_hyphens=False) for line in lines
    )
    return f"{subject}\n\n{body}".strip()
