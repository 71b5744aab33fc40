"""Secrets that must survive a broker crash without being written to disk."""

import json
from contextlib import suppress

from lidloop.host.supervised import get_supervisor_channel


class SecretCache:
    """A string map that is mirrored in the supervisor's memory, if the broker has a supervisor."""

    def __init__(self) -> None:
        self._channel = get_supervisor_channel()
        self._values: dict[str, str] = json.loads(self._channel.secrets or b"{}") if self._channel else {}

    def get(self, name: str) -> str | None:
        return self._values.get(name)

    def put(self, name: str, value: str | None) -> None:
        """Set `name` to `value`, or remove it if `value` is None."""
        if value is None:
            self._values.pop(name, None)
        else:
            self._values[name] = value
        if self._channel:
            # The write fails if the supervisor has died, which `watch_supervisor` handles.
            with suppress(OSError), open(self._channel.descriptor, "w", closefd=False) as writer:
                writer.write(json.dumps(self._values) + "\n")
