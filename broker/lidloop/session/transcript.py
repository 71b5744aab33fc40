"""A session's context: the stored turns that the model sees, and their size in tokens."""

from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from lidloop.model.content import Content, ToolResult, replace_surrogates
from lidloop.model.prices import Usage
from lidloop.model.request import DEFAULT_EFFORT, Prompt, RequestBuffer, RequestEncoder, RequestPrefix, Role
from lidloop.model.response import BYTES_PER_TOKEN
from lidloop.protocol.enums import TurnKind
from lidloop.session.archive import TranscriptArchive, TurnRow
from lidloop.store.table import RecordTable


class ContextRange(Struct, frozen=True):
    """The rows of the archive that form the context: an optional summary, and then a tail of turns."""

    summary_seq: int = field(default=0, name="summary")
    tail_start_seq: int = field(default=0, name="tail")
    thinking_removed_through_seq: int = field(default=0, name="bare")


class CompactionBoundary(NamedTuple):
    """A position at which a summary can end without separating a tool call from its result."""

    buffer_offset: int
    max_token_count: int  # of the prompt up to this position
    tail_start_seq: int
    step: int


class _Context:
    """The encoded turns of a `ContextRange`, and their counts. It is rebuilt when the range changes."""

    def __init__(self, buffer: RequestBuffer) -> None:
        self.buffer = buffer
        self.counted_tokens = 0
        self.uncounted_bytes = buffer.prefix_byte_count
        self.base_token_count = 0
        self.last_seq = 0
        self.step_count = 0
        self.first_step = 0
        self.last_request: CompactionBoundary | None = None
        self.last_response: TurnRow | None = None

    @property
    def token_count(self) -> int:
        return self.counted_tokens + self.uncounted_bytes // BYTES_PER_TOKEN

    def append_row(self, row: TurnRow, effort: str | None = None) -> None:
        """`effort` is that of a response, if it differs from the prefix's."""
        self.buffer.set_effort(effort)
        start_offset = self.buffer.end_offset
        is_response = row.kind is TurnKind.ASSISTANT
        self.buffer.append_turn(Role.ASSISTANT if is_response else Role.USER, row.content)
        self.uncounted_bytes += self.buffer.end_offset - start_offset
        # A summary is newer than the tail that follows it.
        self.last_seq, self.step_count = max(self.last_seq, row.seq), max(self.step_count, row.step)
        if not start_offset:
            self.base_token_count = self.token_count
        if is_response:
            self.last_response, self.first_step = row, self.first_step or row.step
        if row.prompt_tokens:
            self.last_request = CompactionBoundary(start_offset, row.prompt_tokens, row.seq, row.step - 1)
            self.counted_tokens, self.uncounted_bytes = row.prompt_tokens + row.output_tokens, 0


def reset_prefix(archive: TranscriptArchive) -> None:
    """Make the next `Transcript` of `archive` use the prefix that it is given. None may be open now.

    Thinking is signed against the old prefix and model, so it is removed from the context.
    """
    prefixes, ranges = _open_tables(archive)
    context_range = ranges.get(archive.session) or ContextRange()
    last_seq = max((row.seq for row in archive.iterate_rows(context_range.tail_start_seq)), default=0)
    with archive.database.transaction():
        prefixes.delete(archive.session)
        ranges.put(archive.session, replace(context_range, thinking_removed_through_seq=last_seq))


def _open_tables(archive: TranscriptArchive) -> tuple[RecordTable[RequestPrefix], RecordTable[ContextRange]]:
    return (
        RecordTable(archive.database, "frame", RequestPrefix, archive.goal_id),
        RecordTable(archive.database, "span", ContextRange, archive.goal_id),
    )


class Transcript:
    """The context of one session. Adding a turn takes no time that grows with the history.

    `prefix` is used only for a new session. An existing session keeps its prefix until `reset_prefix`,
    except for the model, which thinking is not signed against.
    """

    def __init__(self, archive: TranscriptArchive, prefix: RequestPrefix, encoder: RequestEncoder) -> None:
        self.archive = archive
        self._encoder = encoder
        prefixes, self._ranges = _open_tables(archive)
        stored_prefix = prefixes.get(archive.session) or prefixes.put(archive.session, prefix)
        self._prefix = replace(stored_prefix, model=prefix.model)
        self._efforts = RecordTable(archive.database, "effort_by_step", dict[int, str], archive.goal_id)
        self._effort_by_first_step = self._efforts.get(archive.session) or {}
        self._range = self._ranges.get(archive.session) or ContextRange()
        self._context = self._load_context()

    @property
    def is_empty(self) -> bool:
        return self._context.buffer.last_role is None

    @property
    def ends_with_assistant(self) -> bool:
        return self._context.buffer.last_role is Role.ASSISTANT

    @property
    def token_count(self) -> int:
        """The estimated size of the context."""
        return self._context.token_count

    @property
    def base_token_count(self) -> int:
        """The size of the prefix and the first turn, which compaction cannot reduce."""
        return self._context.base_token_count

    @property
    def step_count(self) -> int:
        """The number of responses since the session started."""
        return self._context.step_count

    @property
    def first_step(self) -> int:
        """The step of the oldest response in the context, or 0 if there is none."""
        return self._context.first_step

    @property
    def last_response(self) -> TurnRow | None:
        return self._context.last_response

    @property
    def last_request_boundary(self) -> CompactionBoundary | None:
        """The end of the last answered request, unless the context has been rewritten since."""
        return self._context.last_request

    @property
    def end_boundary(self) -> CompactionBoundary:
        context, max_token_count = self._context, self.build_prompt().max_token_count
        return CompactionBoundary(
            context.buffer.end_offset, max_token_count, context.last_seq + 1, context.step_count
        )

    def build_prompt(self) -> Prompt:
        context = self._context
        max_token_count = context.counted_tokens + context.uncounted_bytes
        return context.buffer.build_prompt(max_token_count, self._get_effort(self.step_count + 1))

    def build_last_prompt(self) -> Prompt | None:
        """Return the prompt of the last answered request, unless the context has been rewritten since."""
        if (boundary := self._context.last_request) is None:
            return None
        return self._context.buffer.build_earlier_prompt(boundary.buffer_offset, boundary.max_token_count)

    @property
    def effort(self) -> str:
        """The effort level of the next response."""
        return self._get_effort(self.step_count + 1) or self._prefix.effort or DEFAULT_EFFORT

    def set_effort(self, effort: str) -> None:
        """Use `effort` from the next response on. The API applies it only if user text precedes that."""
        efforts = self._effort_by_first_step | {self.step_count + 1: effort}
        self._effort_by_first_step = self._efforts.put(self.archive.session, efforts)

    def build_question_prompt(self, question: str, boundary: CompactionBoundary) -> Prompt:
        """Return the context up to `boundary`, followed by `question`."""
        return self._context.buffer.build_question_prompt(
            question, boundary.buffer_offset, boundary.max_token_count
        )

    def build_standalone_prompt(self, question: str) -> Prompt:
        """Return `question` with the session's system prompt and tools, but without its history."""
        return self._context.buffer.build_standalone_prompt(question)

    def set_token_count(self, token_count: int) -> None:
        """Replace the estimated size with the server's count."""
        self._context.counted_tokens, self._context.uncounted_bytes = token_count, 0

    def add_user_text(self, text: str) -> None:
        row = self.archive.append_turn(TurnKind.USER, self.step_count, Content.from_text(text))
        self._context.append_row(row)

    def add_response(self, content: Content, usage: Usage) -> None:
        row = self.archive.append_turn(
            TurnKind.ASSISTANT, self.step_count + 1, content, usage.prompt_tokens, usage.output_tokens
        )
        self._context.append_row(row, self._get_effort(row.step))

    def add_tool_result(self, call_id: str, text: str, *, is_error: bool) -> None:
        result = ToolResult(call_id, replace_surrogates(text).replace("\0", "␀"), is_error)
        row = self.archive.append_turn(TurnKind.RESULT, self.step_count, Content.from_blocks(result))
        self._context.append_row(row)

    def load_rows(self) -> list[TurnRow]:
        """Return the stored rows of the context, in the order in which the model sees them."""
        summary_seq = self._range.summary_seq
        summary = [next(self.archive.iterate_rows(summary_seq))] if summary_seq else []
        tail = self.archive.iterate_rows(self._range.tail_start_seq)
        return summary + [row for row in tail if row.kind is not TurnKind.SUMMARY]

    def replace_with_summary(self, summary: str, boundary: CompactionBoundary) -> None:
        """Replace the turns before `boundary`. Later thinking is signed against them, so it is removed."""
        row = self.archive.append_turn(TurnKind.SUMMARY, self.step_count, Content.from_text(summary))
        self._set_range(ContextRange(row.seq, boundary.tail_start_seq, row.seq))

    def remove_thinking(self) -> bool:
        """Remove every thinking block from the context, and return whether there was any."""
        previous_size = self._context.buffer.end_offset
        self._set_range(replace(self._range, thinking_removed_through_seq=self._context.last_seq))
        return self._context.buffer.end_offset < previous_size

    def _set_range(self, context_range: ContextRange) -> None:
        self._range = self._ranges.put(self.archive.session, context_range)
        self._context = self._load_context()

    def _load_context(self) -> _Context:
        context = _Context(RequestBuffer(self._encoder, self._prefix))
        for row in self.load_rows():
            if row.kind is TurnKind.ASSISTANT and row.seq <= self._range.thinking_removed_through_seq:
                # The stored token count describes a request that is no longer a prefix of the context.
                row = row._replace(content=row.content.remove_thinking(), prompt_tokens=0)
            context.append_row(row, self._get_effort(row.step) if row.kind is TurnKind.ASSISTANT else None)
        return context

    def _get_effort(self, step: int) -> str | None:
        """Return the effort level of the response `step`, or None if it is the prefix's."""
        efforts = reversed(self._effort_by_first_step.items())
        return next((effort for first_step, effort in efforts if first_step <= step), None)
