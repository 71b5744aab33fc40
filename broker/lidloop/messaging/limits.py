"""Limits on message size, sending rate and mailbox size."""

import time
from collections.abc import Callable

from lidloop.errors import ErrorCode, LidloopError

MAX_MESSAGE_BYTES = 1024 * 1024
MAX_UNREAD_COUNT = 10_000
# A goal pays for the text that it reads, so its sessions have lower limits.
MAX_GOAL_MESSAGE_BYTES = 32 * 1024
MAX_GOAL_UNREAD_COUNT = 100

MAX_MESSAGES_PER_SECOND = 1000  # for each sender
MAX_BURST_SIZE = 5000
MAX_KEY_LENGTH = 200


class MessageLimiter:
    """Enforces the limits on each message. `count_unread` gives the size of an address's mailbox."""

    def __init__(
        self, count_unread: Callable[[str], int], get_time: Callable[[], float] = time.monotonic
    ) -> None:
        self._count_unread = count_unread
        self._get_time = get_time
        # By sender: the time at which its messages so far would have been sent at the maximum rate.
        self._rate_deadlines: dict[str, float] = {}
        # By recipient: the number of messages to accept before its mailbox is counted again.
        self._remaining_capacity: dict[str, int] = {}

    def check_message(self, sender: str, recipient: str, text: str, *, is_session: bool = False) -> None:
        """Count a message against the limits, or raise `LidloopError` if it exceeds one.

        `is_session` says whether `recipient` is a session of a goal.
        """
        max_bytes = MAX_GOAL_MESSAGE_BYTES if is_session else MAX_MESSAGE_BYTES
        max_unread_count = MAX_GOAL_UNREAD_COUNT if is_session else MAX_UNREAD_COUNT
        if not text.strip():
            raise LidloopError(
                "The message text is empty.", code=ErrorCode.INVALID_REQUEST, remedy="Send some text."
            )
        if (byte_count := len(text.encode())) > max_bytes:
            raise LidloopError(
                f"The message has {byte_count:,} bytes, and the limit is {max_bytes // 1024} KiB.",
                code=ErrorCode.LIMIT_EXCEEDED,
                remedy="Shorten it, or send it in parts.",
            )
        now = self._get_time()
        deadline = max(self._rate_deadlines.get(sender, now), now) + 1 / MAX_MESSAGES_PER_SECOND
        if deadline - now > MAX_BURST_SIZE / MAX_MESSAGES_PER_SECOND:
            raise LidloopError(
                f"{sender} has exceeded the limit of {MAX_MESSAGES_PER_SECOND} messages per second.",
                code=ErrorCode.RATE_LIMITED,
                remedy="Send the message again at a lower rate.",
            )
        capacity = self._remaining_capacity.get(recipient) or max_unread_count - self._count_unread(recipient)
        if capacity <= 0:
            raise LidloopError(
                f"{recipient} has reached the limit of {max_unread_count} unread messages.",
                code=ErrorCode.MAILBOX_FULL,
                remedy="Send the message again after it has read some.",
            )
        self._rate_deadlines[sender] = deadline
        self._remaining_capacity[recipient] = capacity - 1


def check_message_key(key: str) -> None:
    if not 0 < len(key) <= MAX_KEY_LENGTH:
        raise LidloopError(
            f"The message `key` has {len(key)} characters.",
            code=ErrorCode.INVALID_REQUEST,
            remedy=f"Use a key of 1 to {MAX_KEY_LENGTH} characters.",
        )
