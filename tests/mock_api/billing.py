"""Responses whose report differs from the bill, and errors in the shapes that gateways send."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from tests.mock_api.script import MockHttpError, MockResponse

type UsageReport = Literal["exact", "zero", "one", "missing", "late", "no_output", "zero_at_end"]

USAGE_REPORTS = ("exact", "zero", "one", "missing", "late", "no_output", "zero_at_end")
US_ONLY_MULTIPLIER = 1.1


@dataclass(frozen=True)
class MeteredResponse(MockResponse):
    """A response whose hidden output takes time, and whose usage is reported as `report` says.

    The server bills the true usage, and hidden output until the client disconnects.
    """

    report: UsageReport = "exact"
    inference_geo: str = "global"
    hidden_tokens_per_second: float = float("inf")

    def rewrite_event(self, event: dict[str, Any], start_usage: dict[str, Any]) -> dict[str, Any]:
        """Return `event` as it is sent. `start_usage` is the true usage of `message_start`."""
        if event["type"] == "message_start":
            usage = self._rewrite_usage(start_usage, start_usage, is_start=True)
            return event | {"message": event["message"] | {"usage": usage}}
        if event["type"] == "message_delta":
            return event | {"usage": self._rewrite_usage(event["usage"], start_usage, is_start=False)}
        return event

    def _rewrite_usage(self, usage: dict[str, Any], start_usage: dict[str, Any], is_start: bool) -> object:
        zero_usage = {"input_tokens": 0, "output_tokens": 0}
        usage = usage | {"inference_geo": self.inference_geo}
        return {
            "exact": usage,
            "zero": zero_usage,
            "one": {"input_tokens": 1, "output_tokens": 1},
            "missing": None,
            "late": zero_usage if is_start else start_usage | usage,
            "no_output": usage if is_start else {},
            "zero_at_end": usage if is_start else zero_usage,
        }[self.report]


@dataclass(frozen=True)
class MockRawError(MockHttpError):
    """An HTTP response whose `body` is sent as it is if it is text, and otherwise as JSON."""

    body: object = ""


def add_metering(response: MockResponse, **options: Any) -> MeteredResponse:
    values = {field.name: getattr(response, field.name) for field in fields(response)}
    return MeteredResponse(**values | options)
