"""The prompt cache: entries are written only at breakpoints, and read only for an exact prefix."""

from collections import OrderedDict
from collections.abc import Callable, Iterator

import msgspec

from tests.mock_api import signing
from tests.mock_api.schema import RequestBody, RequestValidationError, ToolResult, ToolUse, Usage
from tests.mock_api.validation import Prefix

MIN_CACHEABLE_TOKENS = 512
MAX_BREAKPOINTS = 4
MAX_LOOKBACK_POSITIONS = 20
_TTL_SECONDS = {"5m": 300, "1h": 3600}

CacheEntries = list[tuple[bytes, str]]


class PromptCache:
    """The cached prefixes, with their expiry times for each TTL."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._expiry_times: dict[str, OrderedDict[bytes, float]] = {
            ttl: OrderedDict() for ttl in _TTL_SECONDS
        }

    def look_up_prompt(self, body: RequestBody, end: Prefix) -> tuple[Usage, CacheEntries]:
        """Return the prompt's usage, and the entries to write once the response has started."""
        breakpoints = _get_breakpoints(body, end)
        settings = msgspec.json.encode([body.thinking, body.tool_choice, body.output_config], order="sorted")

        def build_key(prefix: Prefix) -> bytes:
            return signing.compute_digest(
                prefix.cache_digest, body.model.encode(), settings if prefix.role else b""
            )

        self._remove_expired()
        read_tokens = 0
        entries: CacheEntries = []
        for prefix in (
            position
            for breakpoint_prefix, _ in reversed(breakpoints)
            for position in _iterate_positions(breakpoint_prefix)
        ):
            cache_key = build_key(prefix)
            if entries := [
                (cache_key, ttl)
                for ttl, expiry_times in self._expiry_times.items()
                if cache_key in expiry_times
            ]:
                read_tokens = prefix.token_count
                break
        written_tokens = dict.fromkeys(_TTL_SECONDS, 0)
        cached_tokens = read_tokens
        for breakpoint_prefix, ttl in breakpoints:
            if breakpoint_prefix.token_count > cached_tokens:
                written_tokens[ttl] += breakpoint_prefix.token_count - cached_tokens
                cached_tokens = breakpoint_prefix.token_count
            entries.append((build_key(breakpoint_prefix), ttl))
        return Usage(
            end.token_count - cached_tokens, written_tokens["5m"], written_tokens["1h"], read_tokens
        ), entries

    def write_entries(self, entries: CacheEntries, started_at: float) -> None:
        for key, ttl in entries:
            self._expiry_times[ttl][key] = started_at + _TTL_SECONDS[ttl]
            self._expiry_times[ttl].move_to_end(key)

    def clear(self) -> None:
        for expiry_times in self._expiry_times.values():
            expiry_times.clear()

    def _remove_expired(self) -> None:
        now = self._clock()
        for expiry_times in self._expiry_times.values():
            while expiry_times and next(iter(expiry_times.values())) < now:
                expiry_times.popitem(last=False)


def _get_breakpoints(body: RequestBody, end: Prefix) -> list[tuple[Prefix, str]]:
    breakpoints = [*end.breakpoints, (end, body.cache_control)] if body.cache_control else end.breakpoints
    ttls = [cache_control.ttl for _, cache_control in breakpoints]
    if len(ttls) > MAX_BREAKPOINTS:
        raise RequestValidationError(
            f"A maximum of {MAX_BREAKPOINTS} blocks with cache_control may be provided"
        )
    if ttls != sorted(ttls):
        raise RequestValidationError("a ttl='1h' cache_control block must not come after a ttl='5m' one")
    return [
        (prefix, cache_control.ttl)
        for prefix, cache_control in breakpoints
        if prefix.token_count >= MIN_CACHEABLE_TOKENS
    ]


def _iterate_positions(prefix: Prefix) -> Iterator[Prefix]:
    """Iterate backward from a breakpoint. Consecutive calls, or results, count as one position."""
    remaining_count = MAX_LOOKBACK_POSITIONS
    while remaining_count and prefix.previous:
        yield prefix
        is_same_position = isinstance(prefix.block, ToolUse | ToolResult) and type(
            prefix.previous.block
        ) is type(prefix.block)
        remaining_count -= not is_same_position
        prefix = prefix.previous
