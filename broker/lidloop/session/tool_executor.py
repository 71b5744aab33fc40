"""Execution of a response's tool calls. Each call gets exactly one result."""

import asyncio
import itertools
import json
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lidloop.errors import LidloopError
from lidloop.model.content import ToolCall
from lidloop.protocol.enums import TurnKind
from lidloop.protocol.events import ToolCallEvent, ToolResultEvent
from lidloop.session.hooks import SessionHooks
from lidloop.session.markup import escape_tags
from lidloop.session.transcript import Transcript
from lidloop.tools.arguments import decode_json_arguments
from lidloop.tools.base import CallContext, Tool, ToolError
from lidloop.utils.text import truncate_middle
from lidloop_resources import render_prompt

MAX_PARALLEL_CALLS = 8
MAX_CALLS_PER_RESPONSE = 64
MAX_FULL_RESULTS_PER_STEP = 3
MIN_RESULT_BYTES = 300
MAX_LOGGED_BYTES = 2000
MAX_LOGGED_ARGUMENTS = 10


class _PendingCall(NamedTuple):
    call: ToolCall
    context: CallContext


class ToolExecutor:
    """Runs tool calls and stores their results in the transcript.

    `get_max_result_bytes` returns the size limit of one result. The results of one step share
    `MAX_FULL_RESULTS_PER_STEP` times that limit.
    """

    def __init__(
        self,
        transcript: Transcript,
        tools: list[Tool],
        hooks: SessionHooks,
        get_max_result_bytes: Callable[[], int],
    ) -> None:
        self.is_executing = False
        self._transcript = transcript
        self._database = transcript.archive.database
        self._tools = {tool.name: tool for tool in tools}
        self._hooks = hooks
        self._get_max_result_bytes = get_max_result_bytes
        self._last_call_id = ""

    async def execute_calls(self, *, is_resumed: bool = False) -> None:
        """Run the last response's calls. `is_resumed` means that an earlier run may have started them."""
        response = self._transcript.last_response
        if response is None or not (calls := response.content.get_tool_calls()):
            return
        self._last_call_id = calls[-1].id
        full_result_bytes = self._get_max_result_bytes()
        shared_bytes = MAX_FULL_RESULTS_PER_STEP * full_result_bytes // len(calls)
        max_result_bytes = max(min(full_result_bytes, shared_bytes), MIN_RESULT_BYTES)
        key_prefix = f"{self._transcript.archive.session}:{response.step}"
        create_context = partial(
            CallContext,
            requested_at=min(response.timestamp, time.time()),  # the clock may have been set back since
            max_result_bytes=max_result_bytes,
            step=response.step,
            first_step=self._transcript.first_step,
        )
        pending_calls = [
            _PendingCall(call, create_context(f"{key_prefix}:{index}")) for index, call in enumerate(calls)
        ]
        if is_resumed:
            pending_calls = self._resolve_interrupted_calls(pending_calls, response.seq)
        self.is_executing = True
        try:
            for batch in self._split_into_batches(pending_calls[:MAX_CALLS_PER_RESPONSE]):
                await self._execute_batch(batch)
        finally:
            self.is_executing = False
        for call, _ in pending_calls[MAX_CALLS_PER_RESPONSE:]:
            message = render_prompt("session.too_many_calls", max_count=MAX_CALLS_PER_RESPONSE)
            self._store_result(call, message, is_error=True)

    def _resolve_interrupted_calls(self, calls: list[_PendingCall], response_seq: int) -> list[_PendingCall]:
        """Return the calls that remain to be run.

        If a call that is not idempotent may have started, fail every unanswered call and return none.
        """
        rows = self._transcript.archive.iterate_rows(response_seq)
        result_rows = (row for row in rows if row.kind is TurnKind.RESULT)
        answered_ids = {result.call_id for row in result_rows for result in row.content.get_tool_results()}
        unanswered_calls = [pending for pending in calls if pending.call.id not in answered_ids]
        started_batch = next(iter(self._split_into_batches(unanswered_calls)), [])
        if all((tool := self._tools.get(call.name)) and tool.idempotent for call, _ in started_batch):
            return unanswered_calls
        interrupted, not_run = (
            render_prompt("session.call_interrupted"),
            render_prompt("session.call_not_run"),
        )
        with self._database.transaction():
            for index, (call, _) in enumerate(unanswered_calls):
                self._store_result(
                    call, interrupted if index < len(started_batch) else not_run, is_error=True
                )
        return []

    def _split_into_batches(self, calls: list[_PendingCall]) -> list[list[_PendingCall]]:
        """Group consecutive calls that may run in parallel. Every other call is a batch of its own."""
        batches: list[list[_PendingCall]] = []
        for is_parallel, group in itertools.groupby(calls, self._is_parallel):
            batch_size = MAX_PARALLEL_CALLS if is_parallel else 1
            batches += map(list, itertools.batched(group, batch_size, strict=False))
        return batches

    def _is_parallel(self, pending: _PendingCall) -> bool:
        tool = self._tools.get(pending.call.name)
        return tool is not None and tool.parallel

    async def _execute_batch(self, batch: list[_PendingCall]) -> None:
        if len(batch) == 1:
            await self._execute_call(*batch[0])
            return
        async with asyncio.TaskGroup() as group:
            previous_task = None
            for call, context in batch:
                previous_task = group.create_task(self._execute_call(call, context, previous_task))

    async def _execute_call(
        self, call: ToolCall, context: CallContext, previous_task: asyncio.Task[None] | None = None
    ) -> None:
        started_at, is_error = time.monotonic(), False
        # Tools truncate their own output. The allowance preserves their note on how to read the remainder.
        max_bytes = context.max_result_bytes + MIN_RESULT_BYTES
        try:
            tool = self._get_allowed_tool(call.name)
            # The effects and the result of a synchronous tool are stored in one transaction.
            with self._database.transaction():
                outcome = tool.run(
                    decode_json_arguments(call.arguments, tool.definition.get("input_schema")), context
                )
                if isinstance(outcome, str):
                    self._store_result(call, truncate_middle(outcome, max_bytes), is_error=False)
                    return
            result = await outcome
        except (ToolError, LidloopError) as error:
            result, is_error = str(error), True
        duration_seconds = time.monotonic() - started_at
        if previous_task:  # some servers match results to calls by order alone
            await previous_task
        self._store_result(
            call, truncate_middle(result, max_bytes), is_error=is_error, duration_seconds=duration_seconds
        )

    def _get_allowed_tool(self, name: str) -> Tool:
        """Check the session's current tools, which may differ from the definitions in its prefix."""
        if name not in self._tools:
            raise ToolError(render_prompt("session.unknown_tool", name=name, names=", ".join(self._tools)))
        self._hooks.check_tool_allowed(name)
        return self._tools[name]

    def _store_result(
        self, call: ToolCall, result: str, *, is_error: bool, duration_seconds: float = 0
    ) -> None:
        result = escape_tags(result) if result.strip() else render_prompt("tools.no_output")
        # Nothing depends on a step's last result until the next request, whose reservation is synced to disk.
        is_last = call.id == self._last_call_id
        with self._database.unsynced_transaction() if is_last else self._database.transaction():
            self._transcript.add_tool_result(call.id, result, is_error=is_error)
            logged_text, step = truncate_middle(result, MAX_LOGGED_BYTES), self._transcript.step_count
            self._hooks.add_event(logged_text, ToolResultEvent(step, call.name, is_error))
            self._hooks.handle_tool_result(call, result, is_error=is_error, duration_seconds=duration_seconds)


def log_tool_call(hooks: SessionHooks, step: int, call: ToolCall) -> None:
    """Add a `call` event with the first `MAX_LOGGED_ARGUMENTS` arguments, each truncated."""
    logged_arguments = itertools.islice(call.arguments.items(), MAX_LOGGED_ARGUMENTS)
    arguments = {name: _truncate_argument(value) for name, value in logged_arguments}
    first_value = str(next(iter(arguments.values()), ""))[:200]
    hooks.add_event(f"{call.name} {first_value}".strip(), ToolCallEvent(step, call.name, arguments))


def _truncate_argument(value: object) -> object:
    if value is None or isinstance(value, bool | int | float):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return truncate_middle(text, MAX_LOGGED_BYTES)
