"""Lidloop runs Claude agents toward a goal for hours, within limits that code enforces."""

from lidloop._version import __version__
from lidloop.errors import ErrorCode, LidloopError

# Lazy, so that the supervisor and other small processes do not load ZeroMQ.
lazy from lidloop.protocol.peer import Peer

__all__ = ["ErrorCode", "LidloopError", "Peer", "__version__"]
