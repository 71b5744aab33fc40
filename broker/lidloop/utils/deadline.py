"""A deadline that neither system sleep nor a clock that is set back can postpone."""

import time


class Deadline:
    """The end of a delay of `seconds`, on whichever of the wall and monotonic clocks reaches it first.

    Only the wall clock advances during system sleep, and only the monotonic clock cannot be set back.
    """

    def __init__(self, seconds: float) -> None:
        self._wall_time = time.time() + seconds
        self._monotonic_time = time.monotonic() + seconds

    @property
    def remaining_seconds(self) -> float:
        """The time that is left. Reading it rebases both clocks, so that a later sleep still counts."""
        wall_time, monotonic_time = time.time(), time.monotonic()
        seconds = max(min(self._wall_time - wall_time, self._monotonic_time - monotonic_time), 0)
        if seconds:
            self._wall_time, self._monotonic_time = wall_time + seconds, monotonic_time + seconds
        else:
            self._monotonic_time = monotonic_time
        return seconds
