"""The stored turns of a session, including those that compaction removed from its context."""

import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from lidloop.model.content import Content, ContentBlock, ToolCall, ToolResult
from lidloop.protocol.control import GetTranscript
from lidloop.protocol.enums import TurnKind
from lidloop.protocol.records import Turn
from lidloop.store.database import Database

MAX_PAGE_TURNS = 1000
_SELECT_TURNS = "SELECT seq, step, at, kind, prompt, output, blocks FROM turns WHERE goal = ? AND session = ?"

logger = logging.getLogger(__name__)


class TurnRow(NamedTuple):
    """One stored turn. The token counts are those of a response and its request, and 0 for other kinds."""

    seq: int
    step: int  # the number of responses up to and including this turn
    timestamp: float
    kind: TurnKind
    prompt_tokens: int
    output_tokens: int
    content: Content

    def to_turn(self) -> Turn:
        return Turn(self.seq, self.step, self.timestamp, self.kind, format_content(self.content))


def format_content(content: Content) -> str:
    """Return `content` as plain text for people to read."""
    return "\n".join(filter(None, map(_format_block, content.decode_blocks())))


class TranscriptArchive:
    """A session's rows in the `turns` table. `markdown_path` is a best-effort copy for people to read."""

    def __init__(self, database: Database, goal_id: str, session: str, markdown_path: Path) -> None:
        self.database = database
        self.goal_id = goal_id
        self.session = session
        self._markdown_path = markdown_path
        self._has_logged_write_error = False

    def append_turn(
        self, kind: TurnKind, step: int, content: Content, prompt_tokens: int = 0, output_tokens: int = 0
    ) -> TurnRow:
        values = (step, time.time(), kind, prompt_tokens, output_tokens)
        seq = self.database.insert(
            "INSERT INTO turns (goal, session, step, at, kind, prompt, output, blocks)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            *(self.goal_id, self.session, *values, content.encoded),
        )
        row = TurnRow(seq, *values, content)
        self.database.after_commit(lambda: self._append_markdown(row))
        return row

    def iterate_rows(self, first_seq: int) -> Iterator[TurnRow]:
        sql = f"{_SELECT_TURNS} AND seq >= ? ORDER BY seq"
        return map(_parse_row, self.database.execute(sql, self.goal_id, self.session, first_seq))

    def get_last_step_rows(self) -> list[TurnRow]:
        """Return the last response and the turns after it, or every turn if there is no response."""
        sql = f"{_SELECT_TURNS} AND kind = ? ORDER BY seq DESC LIMIT 1"
        responses = list(self.database.execute(sql, self.goal_id, self.session, TurnKind.ASSISTANT))
        return list(self.iterate_rows(responses[0][0] if responses else 0))

    async def get_page(self, query: GetTranscript) -> list[Turn]:
        limit = min(max(query.limit, 1), MAX_PAGE_TURNS)
        condition = f"seq > ? AND seq < ? ORDER BY seq {'DESC' if query.last else 'ASC'} LIMIT ?"
        turns = await self._query_turns(condition, query.after, query.before or 2**62, limit)
        return turns[::-1] if query.last else turns

    async def get_step(self, step: int) -> list[Turn]:
        return await self._query_turns("step = ? ORDER BY seq", step)

    async def search_turns(self, text: str, before_step: int, limit: int) -> list[Turn]:
        """Return the turns that contain `text`, newest first. ASCII letter case is ignored."""
        json_escaped_text = msgspec.json.encode(text)[1:-1].decode()
        condition = "step < ? AND instr(lower(CAST(blocks AS TEXT)), lower(?)) ORDER BY seq DESC LIMIT ?"
        return await self._query_turns(condition, before_step, json_escaped_text, limit)

    async def _query_turns(self, condition: str, *values: object) -> list[Turn]:
        rows = await self.database.query_in_thread(
            f"{_SELECT_TURNS} AND {condition}",
            *(self.goal_id, self.session, *values),
            size=lambda row: len(row[-1]),
        )
        return [_parse_row(row).to_turn() for row in rows]

    def _append_markdown(self, row: TurnRow) -> None:
        """The turn is already committed, so a failure to copy it is logged and does not stop the session."""
        text = f"## Step {row.step}: {row.kind}\n\n{format_content(row.content)}\n\n"
        try:
            if not self._markdown_path.exists():  # the user may delete these copies
                self._markdown_path.parent.mkdir(exist_ok=True)
            with self._markdown_path.open("ab") as file:
                file.write(text.encode())
        except OSError as error:
            if not self._has_logged_write_error:
                logger.warning("The transcript copy %s is incomplete: %s", self._markdown_path, error)
            self._has_logged_write_error = True


def _parse_row(row: tuple[Any, ...]) -> TurnRow:
    seq, step, timestamp, kind, prompt_tokens, output_tokens, blocks = row
    return TurnRow(seq, step, timestamp, TurnKind(kind), prompt_tokens, output_tokens, Content(blocks))


def _format_block(block: ContentBlock) -> str:
    match block:
        case ToolCall():
            return f"{block.name} {json.dumps(block.arguments, ensure_ascii=False)}"
        case ToolResult(is_error=True):
            return f"Error: {block.text}"
        case _:
            return block.text
