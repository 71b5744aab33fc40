"""The relay between the event log and one ntfy connection: notifications go out, and answers come in."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lidloop.errors import LidloopError
from lidloop.goal.checkpoints import list_open_checkpoints
from lidloop.protocol import control
from lidloop.protocol.enums import CheckpointState, EventKind, NotificationKind, StateReason
from lidloop.protocol.events import CheckpointEvent, NotificationEvent, RemovedEvent, StateEvent
from lidloop.protocol.frames import Request
from lidloop.protocol.quick_answers import MAX_NOTIFICATION_OPTIONS, get_quick_answers
from lidloop.protocol.records import Event, Goal
from lidloop.server.phone.buttons import (
    BUTTON_LIFETIME_SECONDS,
    BudgetExtension,
    ButtonEffect,
    ButtonStore,
    CheckpointAnswer,
)
from lidloop.server.phone.ntfy_client import NtfyAction, NtfyClient, NtfyError, NtfyEvent, NtfyMessage
from lidloop.server.phone.settings import NtfySettings
from lidloop.store.database import Database
from lidloop.store.events import EventLog
from lidloop.store.table import RecordTable
from lidloop.utils.text import format_single_line, sanitize_text

logger = logging.getLogger(__name__)

MAX_TEXT_LENGTH = 600  # at four bytes a character, this is within ntfy's limit of 4,096 bytes
MAX_PROJECT_NAME_LENGTH = 40
MIN_RETRY_DELAY_SECONDS = 1
MAX_RETRY_DELAY_SECONDS = 300
RELAYED_EVENT_KINDS = [EventKind.NOTIFICATION, EventKind.CHECKPOINT, EventKind.STATE, EventKind.REMOVED]
CURSOR_KEY = "seq"

type RequestRunner = Callable[[Request[Any]], Awaitable[None]]


def open_cursor_table(database: Database) -> RecordTable[int]:
    """Return the table with the sequence number of the last event that was relayed."""
    return RecordTable(database, "phone_cursor", int, "")


class PhoneRelay:
    """Relays until it is cancelled. All its progress is stored, so a new instance continues without a gap."""

    def __init__(self, settings: NtfySettings, events: EventLog, run_request: RequestRunner) -> None:
        self.error = ""
        self._settings = settings
        self._client = NtfyClient(settings)
        self._events = events
        self._run_request = run_request
        self._buttons = ButtonStore(events.database)
        self._cursor = open_cursor_table(events.database)
        self._buttons_changed = asyncio.Event()

    async def publish_events(self) -> None:
        await self._repeat_with_backoff(self._publish_next_page)

    async def receive_replies(self) -> None:
        await self._repeat_with_backoff(self._receive_until_buttons_change)

    async def _repeat_with_backoff(self, operation: Callable[[], Awaitable[None]]) -> None:
        delay = MIN_RETRY_DELAY_SECONDS
        while True:
            try:
                await operation()
            except (NtfyError, sqlite3.OperationalError) as error:
                if str(error) != self.error:
                    logger.warning("The phone relay failed and will retry: %s", error)
                self.error = str(error)
                await asyncio.sleep(delay)
                delay = min(2 * delay, MAX_RETRY_DELAY_SECONDS)
            else:
                self.error, delay = "", MIN_RETRY_DELAY_SECONDS

    async def _publish_next_page(self) -> None:
        query = control.GetEvents(after=self._cursor[CURSOR_KEY], wait=True, kinds=RELAYED_EVENT_KINDS)
        for event in (await self._events.read(query)).events:
            match event.payload:
                case NotificationEvent() as notification:
                    if time.time() - event.timestamp < BUTTON_LIFETIME_SECONDS:
                        await self._publish_notification(notification)
                case CheckpointEvent(checkpoint_id, state) if state != CheckpointState.OPEN:
                    await self._withdraw_buttons(checkpoint_id)
                case StateEvent() | RemovedEvent():
                    await self._withdraw_buttons(event.goal)
            self._save_cursor(event)

    def _save_cursor(self, event: Event) -> None:
        with self._events.database.unsynced_transaction():  # a repeated message replaces the first one
            self._cursor.put(CURSOR_KEY, event.seq)

    async def _publish_notification(self, notification: NotificationEvent) -> None:
        goal = self._find_goal(notification.goal)
        effects = self._get_button_effects(notification, goal)
        if (notification.checkpoint and not effects) or (notification.goal and (not goal or goal.demo)):
            return  # it was answered or removed during an outage, or it is about the demo
        title, text = notification.title, sanitize_text(notification.body, MAX_TEXT_LENGTH)
        if goal:
            project_name = format_single_line(Path(goal.project_directory).name, MAX_PROJECT_NAME_LENGTH)
            title = f"{title}: {project_name} {goal.id}"
        if notification.checkpoint and list(effects) == ["Deny"]:
            text += "\n\nTo approve this, review it in the app or with `lidloop checkpoints`."
        sequence_id = notification.checkpoint or notification.goal or notification.kind
        actions = [
            NtfyAction(label, self._settings.reply_url, self._buttons.issue_token(sequence_id, effect))
            for label, effect in effects.items()
        ]
        if actions:
            self._buttons_changed.set()
        await self._client.publish_message(NtfyMessage(format_single_line(title), text, sequence_id, actions))

    def _get_button_effects(
        self, notification: NotificationEvent, goal: Goal | None
    ) -> dict[str, ButtonEffect]:
        """Return the buttons by label. They are those of a desktop notification, for the current state."""
        if notification.kind == NotificationKind.BUDGET and goal and _is_budget_exhausted(goal):
            return {"Extend by half": BudgetExtension(goal.id, goal.budget)}
        return {
            label: CheckpointAnswer(checkpoint.id, answer.approve, answer.option)
            for checkpoint in list_open_checkpoints(self._events)
            if checkpoint.id == notification.checkpoint
            for label, answer in get_quick_answers(checkpoint, MAX_NOTIFICATION_OPTIONS)
        }

    async def _withdraw_buttons(self, sequence_id: str) -> None:
        """Dismiss the notification `sequence_id` if it has buttons, and revoke them."""
        if any(button.sequence_id == sequence_id for button in self._buttons.list_buttons()):
            await self._client.clear_message(sequence_id)
            self._buttons.revoke_notification(sequence_id)
            self._buttons_changed.set()

    async def _receive_until_buttons_change(self) -> None:
        """Keep a connection open only while a button can be pressed."""
        self._buttons_changed.clear()
        if not (buttons := self._buttons.list_buttons()):
            await self._buttons_changed.wait()
            return
        if expired_buttons := [button for button in buttons if button.expires_at < time.time()]:
            await self._handle_replies(follow=False)  # one may have been pressed before it expired
            self._buttons.revoke_buttons(expired_buttons)
            return
        tasks = [
            asyncio.create_task(self._handle_replies(follow=True)),
            asyncio.create_task(self._buttons_changed.wait()),
        ]
        try:
            timeout = min(button.expires_at for button in buttons) - time.time()
            finished, _ = await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            for task in finished:
                task.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _handle_replies(self, *, follow: bool) -> None:
        async for reply in self._client.read_replies(follow=follow):
            await self._handle_reply(reply)
        if follow:
            raise NtfyError(f"{self._settings.url} closed the subscription.", "Check the server.")

    async def _handle_reply(self, reply: NtfyEvent) -> None:
        """Perform the effect of a valid token. A repeat has no effect, so revoking it can follow."""
        if (button := self._buttons.find_button(reply.message, reply.time)) is None:
            return
        with suppress(LidloopError):  # the checkpoint or the goal no longer exists
            match button.effect:
                case CheckpointAnswer(checkpoint_id, approve, option):
                    await self._run_request(control.Answer(checkpoint_id, approve, option))
                case BudgetExtension(goal_id, budget):
                    goal = self._find_goal(goal_id)
                    if goal and _is_budget_exhausted(goal) and goal.budget == budget:
                        await self._run_request(control.Extend(goal_id))
        self._buttons.revoke_buttons([button])

    def _find_goal(self, goal_id: str) -> Goal | None:
        return RecordTable(self._events.database, "goal", Goal, goal_id).get(goal_id)


def _is_budget_exhausted(goal: Goal) -> bool:
    """Return whether the goal's own budget, and not the daily limit, has paused it."""
    return goal.reason == StateReason.BUDGET and not goal.daily_limit
