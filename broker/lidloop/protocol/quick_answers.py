"""The answers that a menu or a notification may offer for a checkpoint."""

from lidloop.protocol.control import Answer
from lidloop.protocol.enums import CheckpointKind
from lidloop.protocol.records import Checkpoint
from lidloop.utils.text import sanitize_text

MAX_QUESTION_LENGTH = 240
MAX_OPTION_LENGTH = 60
MAX_NOTIFICATION_OPTIONS = 3


def get_quick_answers(checkpoint: Checkpoint, max_options: int) -> list[tuple[str, Answer]]:
    """Return labelled answers. They include approval only if the whole question can be displayed.

    Menus and notifications alter and truncate text, so a command, host or diff is approved only in a window.
    """
    deny = ("Deny", Answer(checkpoint.id, approve=False))
    options = checkpoint.options
    fits_display = (
        len(checkpoint.question) <= MAX_QUESTION_LENGTH
        and len(options) <= max_options
        and all(len(option) <= MAX_OPTION_LENGTH for option in options)
    )
    if checkpoint.kind != CheckpointKind.QUESTION or checkpoint.exact or not fits_display:
        return [deny]
    if options:
        return [
            (f"{number}. {sanitize_text(option, multiline=False)}", Answer(checkpoint.id, True, number))
            for number, option in enumerate(options, 1)
        ]
    return [("Approve", Answer(checkpoint.id, approve=True)), deny]
