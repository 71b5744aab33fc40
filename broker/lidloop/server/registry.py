"""Decoding of request frames, and the mapping from request types to handlers."""

import inspect
from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import Any

import msgspec

from lidloop._version import __version__
from lidloop.errors import ErrorCode, LidloopError
from lidloop.protocol.build import get_build_id
from lidloop.protocol.frames import (
    MAX_FRAME_BYTES,
    Request,
    RequestEnvelope,
    Route,
    create_build_mismatch_error,
)

_envelope_decoder = msgspec.json.Decoder(RequestEnvelope)


def decode_envelope(frames: list[memoryview]) -> RequestEnvelope:
    """Decode the frames of one ZeroMQ message, or raise `LidloopError`."""
    remedy = f"Send one frame of JSON, of at most {MAX_FRAME_BYTES // 2**20} MiB."
    if len(frames) != 1 or len(frames[0]) > MAX_FRAME_BYTES:
        raise _create_invalid_request_error(
            f"it has {sum(map(len, frames)):,} bytes in {len(frames)} frames", remedy
        )
    try:
        return _envelope_decoder.decode(frames[0])
    except (ValueError, RecursionError) as error:
        raise _create_invalid_request_error(str(error), remedy) from error


class HandlerRegistry[C]:
    """The request types that one socket accepts, and their handlers. `C` is the handlers' second argument."""

    def __init__(self, routes: Iterable[Route[C]]) -> None:
        self._handlers = dict(routes)
        self._decoder: msgspec.json.Decoder[Request[Any]] = msgspec.json.Decoder(reduce(or_, self._handlers))
        self._build_id = get_build_id()  # computed now, because an upgrade replaces the files later

    def decode_request(self, envelope: RequestEnvelope) -> Request[Any]:
        """Return the request in `envelope`. Only a stable request is accepted from another build."""
        is_same_build = envelope.version == self._build_id
        if not is_same_build and envelope.version != __version__:
            raise create_build_mismatch_error(envelope.version, self._build_id)
        try:
            request = self._decoder.decode(envelope.request)
        except (ValueError, RecursionError) as error:
            if not is_same_build and not all(request_type.stable for request_type in self._handlers):
                raise create_build_mismatch_error(envelope.version, self._build_id) from error
            tags = ", ".join(str(request_type.__struct_config__.tag) for request_type in self._handlers)
            raise _create_invalid_request_error(str(error), f"This socket accepts {tags}.") from error
        if not is_same_build and not request.stable:
            raise create_build_mismatch_error(envelope.version, self._build_id)
        return request

    def call_handler(self, request: Request[Any], context: C) -> object:
        """Return the result of the handler for `request`, which may be an awaitable."""
        return self._handlers[type(request)](request, context)


async def run_request(registry: HandlerRegistry[object], request: Request[Any]) -> None:
    """Perform a control request that has no client, such as that of a notification's button."""
    if inspect.isawaitable(result := registry.call_handler(request, None)):
        await result


def _create_invalid_request_error(cause: str, remedy: str) -> LidloopError:
    return LidloopError(
        f"The request is invalid: {cause[:200]}.", code=ErrorCode.INVALID_REQUEST, remedy=remedy
    )
