"""A non-blocking broker client for the UI thread. Requests run on worker threads and report by callback."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import shiboken6
from PySide6.QtCore import QFileSystemWatcher, QObject, Qt, Signal

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import paths, supervisor
from lidloop.protocol.client import Client
from lidloop.protocol.control import ClaimNotifications, GetEvents, GetStatus, ListGoals, Overview
from lidloop.protocol.enums import EventKind
from lidloop.protocol.frames import Request
from lidloop.protocol.records import Checkpoint, Goal

type ErrorCallback = Callable[[LidloopError], object]

MAX_ENDED_GOALS = 200
URGENT_EVENT_KINDS = [
    EventKind.STATE,
    EventKind.CHECKPOINT,
    EventKind.NOTIFICATION,
    EventKind.TASK,
    EventKind.APPLIED,
    EventKind.REMOVED,
]
# The minimum time between refreshes for all other events, with and without a visible window or menu.
ACTIVE_REFRESH_INTERVAL_SECONDS = 0.25
IDLE_REFRESH_INTERVAL_SECONDS = 10
OTHER_BUILD_POLL_INTERVAL_SECONDS = 2

logger = logging.getLogger(__name__)


class BrokerClient(QObject):
    """Keeps `overview` up to date by long polling, and sends requests without blocking the UI thread."""

    changed = Signal()  # `overview` or `connection_error` has changed.
    notifications_received = Signal(list)
    _callback_posted = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self.overview = Overview(-1, [], [])
        self.connection_error: LidloopError | None = None
        self._idle_clients: dict[bool, list[Client]] = {True: [], False: []}  # by their `start` argument
        self._watchers: set[object] = set()
        self._has_watchers = threading.Event()
        # One thread polls for urgent events, and one for all events. Both tuples are indexed by `is_urgent`.
        self._polling_clients = (Client(start=False), Client(start=False))
        self._reconnect_events = (threading.Event(), threading.Event())
        self._status_file_times = _get_status_file_times()
        self._callback_posted.connect(self._run_callback, Qt.ConnectionType.QueuedConnection)

    def start(self) -> None:
        """Start the broker unless it is running, and begin to poll it."""
        watcher = QFileSystemWatcher([str(paths.get_runtime_directory())], self)
        watcher.directoryChanged.connect(self._handle_runtime_directory_change)
        for is_urgent in (True, False):
            threading.Thread(target=self._poll_broker, args=(is_urgent,), daemon=True).start()

    def start_broker(self, on_error: ErrorCallback) -> None:
        def handle_error(error: LidloopError) -> None:
            self._set_connection_error(error)
            on_error(error)

        self.send_request(self, GetStatus(), lambda _: self._reconnect(), handle_error)

    def restart_broker(self, on_error: ErrorCallback) -> None:
        self.run_in_thread(self, supervisor.restart_broker, lambda _: self.start_broker(on_error), on_error)

    def get_goal(self, goal_id: str) -> Goal | None:
        return next((goal for goal in self.overview.goals if goal.id == goal_id), None)

    def get_checkpoint(self, checkpoint_id: str | None) -> Checkpoint | None:
        """Return the checkpoint if it is open."""
        return next(
            (checkpoint for checkpoint in self.overview.checkpoints if checkpoint.id == checkpoint_id), None
        )

    def set_watching(self, watcher: object, is_watching: bool) -> None:
        """Add or remove a watcher. While there is any, `ACTIVE_REFRESH_INTERVAL_SECONDS` applies."""
        (self._watchers.add if is_watching else self._watchers.discard)(watcher)
        (self._has_watchers.set if self._watchers else self._has_watchers.clear)()

    def send_request[R](
        self, owner: QObject, request: Request[R], on_success: Callable[[R], object], on_error: ErrorCallback
    ) -> None:
        self.run_in_thread(owner, lambda: self.send_blocking_request(request), on_success, on_error)

    def run_in_thread[R](
        self, owner: QObject, job: Callable[[], R], on_success: Callable[[R], object], on_error: ErrorCallback
    ) -> None:
        """Run `job` on a new thread, then one callback on the UI thread unless `owner` was deleted."""

        def run_job() -> None:
            try:
                result = job()
            except Exception as exception:
                error = _convert_exception(exception)
                self.post_to_ui_thread(lambda: shiboken6.isValid(owner) and on_error(error))
            else:
                self.post_to_ui_thread(lambda: shiboken6.isValid(owner) and on_success(result))

        threading.Thread(target=run_job, daemon=True).start()

    def send_blocking_request[R](self, request: Request[R], start: bool = True) -> R:
        """Send `request` from a worker thread. Only a request that the user made may `start` the broker."""
        try:
            client = self._idle_clients[start].pop()
        except IndexError:
            client = Client(start=start)
        try:
            return client.call(request)
        finally:
            self._idle_clients[start].append(client)

    def post_to_ui_thread(self, callback: Callable[[], object]) -> None:
        """Schedule `callback` on the UI thread. This method is thread-safe."""
        with suppress(RuntimeError):  # The app is quitting, and Qt has deleted this object.
            self._callback_posted.emit(callback)

    def _run_callback(self, callback: Callable[[], object]) -> None:
        callback()

    def _poll_broker(self, is_urgent: bool) -> None:
        # Only the first request may start the broker, or the app would undo `lidloop broker stop`.
        if is_urgent:
            with suppress(LidloopError):  # The next request fails with the same error.
                self.send_blocking_request(GetStatus())
        client, reconnect_event = self._polling_clients[is_urgent], self._reconnect_events[is_urgent]
        was_connected = False
        while shiboken6.isValid(self):
            reconnect_event.clear()
            try:
                seq = self._fetch_overview(client)
                was_connected = True
                self._wait_for_event(client, seq, is_urgent)
            except LidloopError as error:
                if not was_connected:  # A dropped connection is retried once: the broker may be restarting.
                    if is_urgent:
                        self.post_to_ui_thread(partial(self._set_connection_error, error))
                    # A broker of another build cannot be long-polled, and no file changes when it stops.
                    is_other_build = error.code == ErrorCode.BUILD_MISMATCH
                    reconnect_event.wait(OTHER_BUILD_POLL_INTERVAL_SECONDS if is_other_build else None)
                was_connected = False
        client.close()

    def _wait_for_event(self, client: Client, seq: int, is_urgent: bool) -> None:
        """Block until there is an event after `seq`. The next overview covers any number of events."""
        if is_urgent and (notifications := client.call(ClaimNotifications())):
            self._fetch_overview(client)  # A notification can be newer than the last overview.
            self.post_to_ui_thread(lambda: self.notifications_received.emit(notifications))
        client.call(GetEvents(after=seq, wait=True, kinds=URGENT_EVENT_KINDS if is_urgent else [], limit=1))
        if not is_urgent:
            self._has_watchers.wait(IDLE_REFRESH_INTERVAL_SECONDS)
            time.sleep(ACTIVE_REFRESH_INTERVAL_SECONDS)

    def _fetch_overview(self, client: Client) -> int:
        overview = client.call(ListGoals(MAX_ENDED_GOALS))
        self.post_to_ui_thread(lambda: self._set_overview(overview))
        return overview.seq

    def _set_overview(self, overview: Overview) -> None:
        if self.connection_error or overview.seq > self.overview.seq:
            self.overview, self.connection_error = overview, None
            self.changed.emit()

    def _set_connection_error(self, error: LidloopError) -> None:
        self.connection_error = error
        self.changed.emit()

    def _handle_runtime_directory_change(self) -> None:
        previous_times, self._status_file_times = self._status_file_times, _get_status_file_times()
        if self._status_file_times != previous_times:
            self._reconnect()

    def _reconnect(self) -> None:
        for event in self._reconnect_events:
            event.set()


class LiveQuery[R]:
    """Keeps a view up to date, with at most one pending request however often `refresh` is called."""

    def __init__(
        self,
        broker: BrokerClient,
        owner: QObject,
        build_request: Callable[[], Request[R]],
        on_result: Callable[[R], object],
    ) -> None:
        self._broker, self._owner = broker, owner
        self._build_request, self._on_result = build_request, on_result
        self._is_pending = self._is_stale = False

    def refresh(self) -> None:
        self._is_stale = True
        if not self._is_pending and not self._broker.connection_error:
            self._is_pending, self._is_stale = True, False
            request = self._build_request()
            job = partial(self._broker.send_blocking_request, request, start=False)
            self._broker.run_in_thread(
                self._owner, job, partial(self._handle_result, request), self._handle_error
            )

    def _handle_result(self, request: Request[R], result: R) -> None:
        if request == self._build_request():  # Otherwise the view has moved on to other data.
            self._on_result(result)
        self._finish_request()

    def _handle_error(self, error: LidloopError) -> None:
        # The goal was removed or the broker has stopped. `BrokerClient.changed` reports both.
        logger.info("A view was not refreshed: %s", error)
        self._finish_request()

    def _finish_request(self) -> None:
        self._is_pending = False
        if self._is_stale:
            self.refresh()


def _get_status_file_times() -> list[int | None]:
    """Return the ctimes of the control socket and the supervisor's PID link. A start replaces them."""

    def get_ctime(path: Path) -> int | None:
        with suppress(OSError):
            return path.lstat().st_ctime_ns
        return None

    socket_path = Path(paths.get_control_endpoint().removeprefix("ipc://"))
    return [get_ctime(socket_path), get_ctime(supervisor.get_pid_link_path())]


def _convert_exception(exception: Exception) -> LidloopError:
    if isinstance(exception, LidloopError):
        return exception
    if isinstance(exception, OSError):
        return LidloopError(str(exception), code=ErrorCode.IO_ERROR)
    logger.error("A background job failed", exc_info=exception)
    return LidloopError(f"Internal error: {exception!r}.", code=ErrorCode.INTERNAL)
