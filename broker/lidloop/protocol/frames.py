"""The envelope of requests and replies. Each is one ZeroMQ frame of JSON."""

from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, ClassVar, Self, get_args

import msgspec
from msgspec import Raw, Struct

from lidloop._version import __version__
from lidloop.errors import ErrorCode, LidloopError
from lidloop.protocol.build import get_build_id
from lidloop.protocol.preflight import PreflightError, PreflightFailure

MAX_FRAME_BYTES = 4 * 1024 * 1024
PROBE = b""  # the broker sends it to test a connection; clients ignore it


class Request[R](Struct, tag=True):
    """The base class of requests. `R` is the result type, and the class name is the default JSON `type`."""

    idempotent: ClassVar[bool] = True
    """Whether a client sends the request again after the broker restarts."""

    stable: ClassVar[bool] = False
    """Whether a broker of another build accepts it. The JSON of a stable request must not change."""

    cancel_on_disconnect: ClassVar[bool] = False
    """Whether the broker abandons it when the client disconnects. Set this if it can wait indefinitely."""

    @classmethod
    def handled_by[C](cls, handler: Callable[[Self, C], R | LidloopError | Awaitable[R]]) -> Route[C]:
        """Pair this request type with `handler`, whose request and result types mypy then checks."""
        return cls, handler


type Route[C] = tuple[type[Request[Any]], Callable[[Any, C], object]]


class RequestEnvelope(Struct):
    """A request with its `id`. `version` is the plain version for a stable request, or else the build id."""

    version: str
    id: int
    request: Raw


class Reply(Struct, omit_defaults=True):
    """The result or error of the request `id`. `error` is the whole text; later fields are its parts."""

    id: int
    result: Raw = Raw(b"null")
    error: str | None = None
    code: str = ""
    message: str = ""
    remedy: str = ""
    field: str = ""
    source: str = ""
    preflight: PreflightFailure | None = None


decode_reply = msgspec.json.Decoder(Reply).decode


def encode_request(request_id: int, request: Request[Any]) -> bytes:
    version = __version__ if request.stable else get_build_id()
    try:
        frame = msgspec.json.encode(RequestEnvelope(version, request_id, Raw(msgspec.json.encode(request))))
    except UnicodeEncodeError as error:
        raise LidloopError(
            "The text is not valid Unicode.", code=ErrorCode.INVALID_REQUEST, remedy="Send it as UTF-8."
        ) from error
    if len(frame) > MAX_FRAME_BYTES:
        raise LidloopError(
            f"The request has {len(frame):,} bytes, and the limit is {MAX_FRAME_BYTES // 2**20} MiB.",
            code=ErrorCode.LIMIT_EXCEEDED,
            remedy="Put the text in a file and send its path.",
        )
    return frame


def build_error_reply(request_id: int, error: LidloopError) -> Reply:
    return Reply(
        request_id,
        error=_replace_surrogates(str(error)),
        code=error.code,
        message=_replace_surrogates(error.message),
        remedy=_replace_surrogates(error.remedy),
        field=_replace_surrogates(error.field),
        source=_replace_surrogates(error.source),
        preflight=error.failure if isinstance(error, PreflightError) else None,
    )


def create_build_mismatch_error(client_build: str, broker_build: str) -> LidloopError:
    return LidloopError(
        f"This client is Lidloop {client_build[:40]}, but the running broker is {broker_build}.",
        code=ErrorCode.BUILD_MISMATCH,
        remedy="Run `lidloop broker stop` and try again; goals continue when the broker restarts. "
        "If the tray app has been open since before an upgrade, restart it too.",
    )


def decode_result[R](request: Request[R], reply: Reply) -> R:
    """Return the result in `reply`, or raise its error as a `LidloopError`."""
    if reply.error is None:
        result: R = _get_result_decoder(type(request)).decode(reply.result)
        return result
    if not reply.code and not request.stable:
        # Only the first release sends no code, and it refuses every build id as another version.
        raise create_build_mismatch_error(get_build_id(), "an earlier build")
    if reply.preflight:
        raise PreflightError(reply.preflight, field=reply.field, remedy=reply.remedy)
    code = ErrorCode(reply.code) if reply.code in ErrorCode else ErrorCode.UNKNOWN
    raise LidloopError(
        reply.message or reply.error, code=code, remedy=reply.remedy, field=reply.field, source=reply.source
    )


def _replace_surrogates(text: str) -> str:
    """Replace the surrogate escapes of an undecodable path, which JSON cannot encode."""
    return text.encode(errors="replace").decode()


@cache
def _get_result_decoder(request_type: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(get_args(request_type.__orig_bases__[0])[0])
