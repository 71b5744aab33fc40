"""The instructions that the user adds to a goal after its launch."""

import time

from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal.store import GoalStore
from lidloop.protocol.events import CorrectionEvent
from lidloop.protocol.records import Correction

MAX_CORRECTIONS = 1000


def validate_correction(store: GoalStore, text: str) -> None:
    if not text.strip():
        raise LidloopError(
            "The correction is empty.", code=ErrorCode.INVALID_VALUE, remedy="Say what should change."
        )
    if store.corrections.count() >= MAX_CORRECTIONS:
        raise LidloopError(
            f"Goal {store.id} has reached the limit of {MAX_CORRECTIONS:,} corrections.",
            code=ErrorCode.LIMIT_EXCEEDED,
            remedy="Start a new goal.",
        )
    # Compaction never drops a correction, so their total size is limited here.
    used_bytes = sum(len(correction.text.encode()) for correction in store.get_active_corrections())
    remaining_bytes = max(store.contract.compaction.window // 2 - used_bytes, 0)
    if (size := len(text.encode())) > remaining_bytes:
        raise LidloopError(
            f"The correction has {size:,} bytes. Corrections are in every request, and only "
            f"{remaining_bytes:,} more bytes fit in the context window.",
            code=ErrorCode.LIMIT_EXCEEDED,
            remedy="Shorten it, or withdraw another.",
        )


def add_correction(store: GoalStore, text: str) -> Correction:
    validate_correction(store, text)
    return save_correction(store, Correction(store.corrections.count() + 1, text, time.time()))


def save_correction(store: GoalStore, correction: Correction) -> Correction:
    with store.database.transaction():
        text = f"Withdrawn: {correction.text}" if correction.withdrawn else correction.text
        store.add_event(text, CorrectionEvent(correction.id, correction.withdrawn))
        return store.corrections.put(correction.id, correction)
