"""The results of the checks before any work, which goals with the same inputs share."""

import asyncio
import time
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec

from lidloop.contract.types import Contract
from lidloop.goal.checks import CheckRun

MAX_AGE_SECONDS = 12 * 3600  # a check may also depend on the date, a service or a system package
MAX_ENTRIES = 64


def encode_command_inputs(contract: Contract) -> bytes:
    """Encode the parts of `contract` that can change the result of its setup and its checks."""
    done = contract.done
    return msgspec.json.encode(
        (contract.project_directory, contract.setup, done.checks, done.timeout, contract.permissions)
    )


class _Entry(NamedTuple):
    baseline: CheckRun
    created_at: float


class BaselineCache:
    """The latest baselines, in memory. A caller holds the key's lock while it computes a missing one."""

    def __init__(self) -> None:
        self._entries: dict[bytes, _Entry] = {}
        self._locks = WeakValueDictionary[bytes, asyncio.Lock]()

    def get_lock(self, key: bytes) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    def get(self, key: bytes) -> CheckRun | None:
        entry = self._entries.get(key)
        return entry.baseline if entry and 0 <= time.time() - entry.created_at < MAX_AGE_SECONDS else None

    def put(self, key: bytes, baseline: CheckRun) -> None:
        self._entries.pop(key, None)
        self._entries[key] = _Entry(baseline, time.time())
        if len(self._entries) > MAX_ENTRIES:
            del self._entries[next(iter(self._entries))]
