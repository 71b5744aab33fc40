"""Classification of error responses, in the Messages API's shape and in those of gateways."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from lidloop.model.errors import (
    AccountError,
    ContentFilterError,
    ContextOverflowError,
    InvalidRequestError,
    ModelError,
    ModelUnavailableError,
    ThinkingSignatureError,
    TransientModelError,
    UnexpectedPeerError,
)
from lidloop.utils.text import format_single_line

MAX_RETRY_AFTER_SECONDS = 6 * 3600
MAX_MESSAGE_LENGTH = 500
_MAX_SCANNED_LENGTH = 10_000
ZERO_RETENTION_MODEL = "claude-opus-5-5"

CERTIFICATE_REMEDY = (
    "Set `model.ca_file` in config.toml, or SSL_CERT_FILE, to your organization's certificates."
)
PROXY_REMEDY = "Check the address and credentials in `model.proxy` or HTTPS_PROXY, and NO_PROXY."
URL_REMEDY = "Check `model.base_url` or ANTHROPIC_BASE_URL, and whether the network requires a sign-in."
_CREDIT_REMEDY = "Add credit, or raise the account's spending limit."
_WORKSPACE_REMEDY = "Set `model.workspace` in config.toml to a workspace's id, or use a workspace's own key."
_RETENTION_REMEDY = (
    f"Enable data retention for the workspace, or choose a model that does not need it with "
    f"`lidloop amend {{id}} --model {ZERO_RETENTION_MODEL}`."
)
_NOT_FOUND_REMEDY = "Check the server's URL, or choose another model with `lidloop amend {id} --model NAME`."
_UNKNOWN_ERROR_REMEDY = (
    "Fix the cause on the server, or choose another model with `lidloop amend {id} --model NAME`."
)

# An error event in a stream has the HTTP status 200, so its type determines the status.
_STATUSES_BY_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
}
_NO_CREDIT = re.compile(
    r"credit balance|reached your specified|spend.limit.reached|insufficient.(credit|balance|fund|quota)"
    r"|(out of|no|more|not enough) credits?\b|exceeded your current quota|budget.(has been |was )?exceeded"
    r"|exceeded.?budget|payment required|balance is (too low|insufficient|exhausted)|billing.hard.limit"
)
_CONTEXT_OVERFLOW = re.compile(
    r"(prompt|input) (is )?too (long|large)|maximum (context|prompt) (length|size)|context.length.exceeded"
    r"|exceed.{0,60}context.(limit|window|length|size)|context.?(limit|window|length|size).{0,30}exceed"
    r"|exceeds the available context|input.{0,40}exceeds the maximum|too many (input|prompt) tokens"
    r"|reduce the length of the (messages|prompt)|exceeded model token limit|maximum model length"
)
_TRANSIENT_CAUSE = re.compile(
    r"(api|server)_error|overload|rate.?limit|time.?d?.?out|internal|unavailable|try again"
)
_HTML_TAG = re.compile(r"<(!doctype|html|head|body)\b", re.IGNORECASE)


class _ErrorFields(NamedTuple):
    message: str
    type: str = ""
    code: str = ""


def create_non_api_error(message: str) -> UnexpectedPeerError:
    return UnexpectedPeerError(message, URL_REMEDY)


def classify_http_error(
    status: int, body: object, headers: Mapping[str, str], redact_secrets: Callable[[str], str]
) -> ModelError:
    """Map an error response to its class. `body` is its decoded JSON, or else its text."""
    fields = _extract_fields(body)
    if status == 200:
        status = int(fields.code) if re.fullmatch("[45][0-9][0-9]", fields.code) else status
        status = _STATUSES_BY_TYPE.get(fields.type, status)
    is_web_page = isinstance(body, str) and bool(_HTML_TAG.search(body))
    message = redact_secrets(fields.message)[:_MAX_SCANNED_LENGTH]
    if is_web_page:
        message = re.sub(r"<[^<>]*>", " ", message)
    message = format_single_line(" ".join(message.split()), MAX_MESSAGE_LENGTH) or "no message"
    description = f"{status} {format_single_line(fields.type, 80) or 'error'}: {message}"
    if 300 <= status < 400:
        target = format_single_line(redact_secrets(headers.get("location", "").partition("?")[0]), 200)
        return create_non_api_error(f"the server redirects to {target} ({status}), which is not followed")
    if status == 407:
        return UnexpectedPeerError(f"the proxy requires authentication ({description})", PROXY_REMEDY)
    if status in (405, 501, 505, 511) or (is_web_page and status < 500 and status not in (408, 413, 429)):
        return create_non_api_error(f"the response is not from the Messages API ({description})")
    text = (
        "" if is_web_page else f"{fields.type} {fields.code} {fields.message[:_MAX_SCANNED_LENGTH]}".lower()
    )
    if permanent_error := _classify_permanent_error(status, text, description):
        return permanent_error
    if status == 200 and "retry-after" not in headers and not _TRANSIENT_CAUSE.search(text):
        return UnexpectedPeerError(description, _UNKNOWN_ERROR_REMEDY)  # no status says that it will pass
    if (status in (200, 408, 409, 429) or status >= 500) and headers.get("x-should-retry") != "false":
        with suppress(ValueError):
            retry_after_seconds = max(0, float(headers.get("retry-after", "")))
            return TransientModelError(description, min(retry_after_seconds, MAX_RETRY_AFTER_SECONDS))
        return TransientModelError(description)
    return InvalidRequestError(description)


def _classify_permanent_error(status: int, text: str, description: str) -> ModelError | None:
    if status == 402 or _NO_CREDIT.search(text):
        return AccountError(description, _CREDIT_REMEDY)
    if status in (400, 403, 404) and re.search(r"workspace.id|workspace.{0,80}not found", text):
        return AccountError(description, _WORKSPACE_REMEDY)
    if status in (400, 403) and re.search(r"(data|day).retention", text):
        return ModelUnavailableError(description, _RETENTION_REMEDY)
    if status in (401, 403) or re.search(r"authentication_error|invalid.api.key|api key not valid", text):
        return AccountError(description)
    # A rate limit on tokens can have the same wording as a full context.
    if status == 413 or (status != 429 and _CONTEXT_OVERFLOW.search(text)):
        return ContextOverflowError(description)
    if "bound to a different conversation" in text:
        return ThinkingSignatureError(description)
    if "blocked by content filter" in text:
        return ContentFilterError(description)
    if status == 404 or re.search(r"model.not.found|(invalid|unknown) model|not a valid model", text):
        return ModelUnavailableError(description, _NOT_FOUND_REMEDY)
    return None


def _extract_fields(body: Any) -> _ErrorFields:
    """Find the innermost error object, which gateways wrap in `error`, in `detail` or in an array."""
    match body:
        case [first, *_]:
            return _extract_fields(first)
        case {"error": dict() | list() as inner} | {"detail": dict() | list() as inner} if inner:
            return _extract_fields(inner)
        case dict():
            texts = (body.get(key) for key in ("message", "Message", "detail", "msg", "error"))
            details = body.get("details")
            code = (isinstance(details, dict) and details.get("error_code")) or body.get("code") or ""
            return _ErrorFields(str(next(filter(None, texts), body)), str(body.get("type") or ""), str(code))
    return _ErrorFields(str(body or ""))
