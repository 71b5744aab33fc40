from contextlib import closing

import pytest

from lidloop.errors import ErrorCode
from lidloop.messaging import limits
from lidloop.messaging.service import MessageService
from lidloop.protocol.peers import Send
from lidloop.store.database import Database
from lidloop.store.events import EventLog
from tests.support.errors import raises_error

SESSION_ADDRESS = "12345678/coordinator"


@pytest.fixture
def messages(tmp_path):
    with closing(Database(tmp_path / "store.db")) as database, database.transaction():
        yield MessageService(EventLog(database))


def send_to_session(messages, text, key="key"):
    return messages.send_message(Send("sender", SESSION_ADDRESS, text, key), lambda _, to: to)


def test_rate_limit_applies_per_sender_and_recovers_over_time():
    current_time = 0.0
    limiter = limits.MessageLimiter(lambda _: 0, lambda: current_time)
    for _ in range(limits.MAX_BURST_SIZE - 1):
        limiter.check_message("fast", "reader", "text")
    with raises_error(ErrorCode.RATE_LIMITED, "fast"):
        for _ in range(2):  # rounding decides which of the two exceeds the burst
            limiter.check_message("fast", "reader", "text")
    limiter.check_message("slow", "reader", "text")
    current_time += 1
    limiter.check_message("fast", "reader", "text")


def test_full_mailbox_refuses_messages_until_one_is_acknowledged(messages):
    receipts = [
        send_to_session(messages, "text", str(index)) for index in range(limits.MAX_GOAL_UNREAD_COUNT)
    ]
    with raises_error(ErrorCode.MAILBOX_FULL, "100 unread"):
        send_to_session(messages, "text")
    messages.acknowledge(SESSION_ADDRESS, receipts[0].id)
    send_to_session(messages, "text")
    assert messages.count_unread(SESSION_ADDRESS) == limits.MAX_GOAL_UNREAD_COUNT


def test_broker_message_is_stored_in_a_full_mailbox(messages):
    for _ in range(limits.MAX_GOAL_UNREAD_COUNT + 1):
        messages.enqueue_message("broker", SESSION_ADDRESS, "text")
    assert messages.count_unread(SESSION_ADDRESS) == limits.MAX_GOAL_UNREAD_COUNT + 1
    with raises_error(ErrorCode.MAILBOX_FULL):
        send_to_session(messages, "text")


def test_message_to_a_session_has_the_lower_size_limit(messages):
    with raises_error(ErrorCode.LIMIT_EXCEEDED, "32 KiB"):
        send_to_session(messages, "x" * (limits.MAX_GOAL_MESSAGE_BYTES + 1))
    assert send_to_session(messages, "x" * limits.MAX_GOAL_MESSAGE_BYTES).state == "queued"


@pytest.mark.parametrize("length", [0, limits.MAX_KEY_LENGTH + 1])
def test_key_of_invalid_length_is_refused(messages, length):
    with raises_error(ErrorCode.INVALID_REQUEST, f"{length} characters"):
        send_to_session(messages, "text", "k" * length)
