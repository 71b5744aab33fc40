"""Delays when the wall clock changes."""

import asyncio
import time

import pytest

from lidloop.model.retry import RetryScheduler
from lidloop.team.waiter import Waiter
from lidloop.utils.deadline import Deadline


@pytest.fixture
def shift_clock(monkeypatch):
    def shift_clock(seconds):
        get_time = time.time
        monkeypatch.setattr(time, "time", lambda: get_time() + seconds)

    return shift_clock


def test_clock_set_back_does_not_postpone_a_deadline_and_a_later_sleep_counts(shift_clock):
    deadline = Deadline(600)
    shift_clock(-3600)
    assert 0 < deadline.remaining_seconds <= 600
    shift_clock(600)
    assert deadline.remaining_seconds == 0
    shift_clock(-3600)
    assert deadline.remaining_seconds == 0


def test_clock_set_back_does_not_renew_an_expired_rate_limit(shift_clock):
    scheduler = RetryScheduler()
    scheduler.record_rate_limit(1e-9)
    shift_clock(-3600)
    assert not scheduler.is_rate_limited


async def test_clock_set_back_does_not_extend_a_wait(shift_clock):
    waiter = Waiter(lambda: shift_clock(-3600))
    await asyncio.wait_for(waiter.wait_until(lambda: False, time.time() + 0.05), 60)
    assert not waiter.is_suspended
