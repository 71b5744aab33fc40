"""Desktop notifications while no tray app runs, and the user's own notification command."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from lidloop.contract.config_file import ConfigFile
from lidloop.errors import LidloopError
from lidloop.goal import notifications
from lidloop.goal.checkpoints import find_checkpoint
from lidloop.host.locks import is_tray_running
from lidloop.host.notify.notifier import Notifier
from lidloop.host.user_command import run_user_command
from lidloop.protocol import control
from lidloop.protocol.enums import CheckpointState, EventKind, NotificationKind
from lidloop.protocol.events import CheckpointEvent, NotificationEvent
from lidloop.protocol.frames import Request
from lidloop.protocol.quick_answers import MAX_NOTIFICATION_OPTIONS, get_quick_answers
from lidloop.protocol.records import Event, Notification
from lidloop.protocol.spend import RAISE_DAILY_LIMIT_LABEL, RaiseDailyLimit
from lidloop.server.registry import HandlerRegistry, run_request
from lidloop.store.events import EventLog
from lidloop.utils.tasks import BackgroundTasks

logger = logging.getLogger(__name__)

MAX_SEPARATE_NOTIFICATIONS = 3  # more than this are combined into one
MAX_SUMMARY_LINE_LENGTH = 60
MAX_QUESTION_LENGTH = 400
USER_COMMAND_KINDS = (
    NotificationKind.DONE,
    NotificationKind.BUDGET,
    NotificationKind.CHECKPOINT,
    NotificationKind.PAUSED,
    NotificationKind.FAILED,
)


class NotificationDispatcher:
    """Shows pending notifications. Their buttons run control requests through `control_registry`."""

    def __init__(
        self, events: EventLog, config_file: ConfigFile, control_registry: HandlerRegistry[object]
    ) -> None:
        self._events = events
        self._config_file = config_file
        self._control_registry = control_registry
        self._notifier = Notifier()
        self._tasks = BackgroundTasks()
        self._last_seq = events.last_seq

    async def run(self) -> None:
        kinds = [EventKind.NOTIFICATION, EventKind.CHECKPOINT]
        while True:
            try:
                await self._show_pending()
            except Exception:
                logger.exception("A notification could not be shown")
            page = await self._events.read(control.GetEvents(after=self._last_seq, wait=True, kinds=kinds))
            self._last_seq = page.seq
            for event in page.events:
                match event.payload:
                    case CheckpointEvent(checkpoint_id, state) if state != CheckpointState.OPEN:
                        self._notifier.clear(checkpoint_id)
                    case NotificationEvent(kind=kind) if kind in USER_COMMAND_KINDS:
                        self._tasks.start(_log_errors(_run_notify_command(self._config_file, event)))

    async def _show_pending(self) -> None:
        """Show and delete the pending notifications. One that cannot be shown remains for the tray app."""
        pending = notifications.list_pending(self._events)
        if not pending or is_tray_running():
            return
        if len(pending) > MAX_SEPARATE_NOTIFICATIONS:
            sent = self._notifier.send(
                f"{len(pending)} updates",
                "\n".join(map(_format_summary_line, pending)),
                self._create_buttons(_get_daily_limit_requests(pending)),
            )
            shown = pending if await asyncio.wrap_future(sent) else []
        else:
            shown = [notification for notification in pending if await self._show_notification(notification)]
        for notification in shown:
            notifications.delete_notification(self._events, notification)

    async def _show_notification(self, notification: Notification) -> bool:
        body = notification.body
        button_requests: dict[str, Request[Any]] = {}
        if notification.daily_limit:
            button_requests = _get_daily_limit_requests([notification])
        elif notification.kind == NotificationKind.BUDGET:
            button_requests = {"Extend": control.Extend(notification.goal)}
        elif notification.checkpoint:
            checkpoint = find_checkpoint(self._events, notification.checkpoint)
            answers = get_quick_answers(checkpoint, MAX_NOTIFICATION_OPTIONS)
            if any(answer.approve for _, answer in answers):
                button_requests = dict(answers)
            else:
                body = f"{body[:MAX_QUESTION_LENGTH]}\nSee `lidloop checkpoints`."
        buttons = self._create_buttons(button_requests)
        key = notification.checkpoint or notification.goal
        return await asyncio.wrap_future(self._notifier.send(notification.title, body, buttons, key=key))

    def _create_buttons(self, requests: dict[str, Request[Any]]) -> dict[str, Callable[[], object]]:
        return {label: self._create_button_callback(request) for label, request in requests.items()}

    def _create_button_callback(self, request: Request[Any]) -> Callable[[], object]:
        """Return a callback that runs `request`, and that the notifier's thread may call."""
        loop = asyncio.get_running_loop()
        return lambda: loop.call_soon_threadsafe(
            self._tasks.start, _log_errors(run_request(self._control_registry, request))
        )


def _get_daily_limit_requests(pending: list[Notification]) -> dict[str, Request[Any]]:
    limit = max(notification.daily_limit or 0 for notification in pending)
    return {RAISE_DAILY_LIMIT_LABEL: RaiseDailyLimit(limit)} if limit else {}


def _format_summary_line(notification: Notification) -> str:
    first_line = notification.body.partition("\n")[0]
    return f"{notification.title}: {first_line[:MAX_SUMMARY_LINE_LENGTH]}"


async def _run_notify_command(config_file: ConfigFile, event: Event) -> None:
    if command := config_file.load().notify.command:
        await run_user_command(command, msgspec.json.encode({"at": event.timestamp, **event.data}) + b"\n")


async def _log_errors(coroutine: Coroutine[Any, Any, None]) -> None:
    try:
        await coroutine
    except (LidloopError, OSError) as error:
        logger.warning("%s", error)
