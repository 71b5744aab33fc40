"""The entry point of the broker process, which connects the components and serves until it is signalled."""

import asyncio
import logging
import resource
import signal
import sqlite3
from contextlib import suppress
from functools import partial

from lidloop.contract.config_file import ConfigFile
from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import paths, supervised
from lidloop.host.keep_awake import SleepInhibitor
from lidloop.host.sleep import SleepMonitor
from lidloop.orchestration.launcher import GoalLauncher
from lidloop.orchestration.manager import GoalManager
from lidloop.orchestration.proposals import ProposalManager
from lidloop.protocol.async_client import SESSIONS_ENDPOINT
from lidloop.protocol.enums import GoalState
from lidloop.protocol.peers import Peers
from lidloop.server.control_handlers import ControlHandlers
from lidloop.server.launch_handlers import get_launch_routes
from lidloop.server.notification_dispatcher import NotificationDispatcher
from lidloop.server.peer_handlers import PeerHandlers
from lidloop.server.phone.service import PhoneService
from lidloop.server.registry import HandlerRegistry, run_request
from lidloop.server.review_handlers import get_review_routes
from lidloop.server.router import Router
from lidloop.store.database import Database
from lidloop.store.events import EventLog
from lidloop.utils.tasks import BackgroundTasks

FILE_DESCRIPTOR_LIMIT = 65_536  # each session uses a socket, a sandbox's pipes and an HTTP connection


class Broker:
    """The goals, sockets and background tasks of one broker process. Create it on the running event loop."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._sleep_inhibitor = SleepInhibitor()
        self._manager = manager = GoalManager(
            EventLog(database), ConfigFile(paths.get_config_path()), self._update_power_state
        )
        self._sleep_monitor = SleepMonitor(self._handle_system_wake)
        self._tasks = BackgroundTasks()
        launcher = GoalLauncher(manager)
        proposals = ProposalManager(manager, launcher)
        self._peer_handlers = PeerHandlers(manager, proposals)
        control_routes = [
            *ControlHandlers(manager, launcher, proposals).get_routes(),
            *get_launch_routes(manager),
            *get_review_routes(manager),
            Peers.handled_by(self._peer_handlers.list_peers),
        ]
        registry = HandlerRegistry(control_routes)
        self._dispatcher = NotificationDispatcher(manager.events, manager.config_file, registry)
        self._phone = PhoneService(manager.events, partial(run_request, registry))
        self._control_routes = [*control_routes, *self._phone.get_routes()]

    async def serve(self) -> None:
        """Resume the active goals, and serve until a signal arrives or the supervisor exits."""
        stop_event = asyncio.Event()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
        supervised.watch_supervisor(stop_event.set)

        manager = self._manager
        with suppress(sqlite3.OperationalError):  # on a full disk, the broker can still answer queries
            self._peer_handlers.withdraw_stale_approvals()
            manager.messages.delete_expired()
            manager.daily_limit.ledger.delete_expired_spend()
        manager.recover_goals()
        # Bind last, so that a client of a broker that cannot start gets the start-up error.
        routers = [
            Router(SESSIONS_ENDPOINT, self._database, self._peer_handlers.get_session_routes()),
            Router(paths.peers_endpoint(), self._database, self._peer_handlers.get_external_routes()),
            Router(paths.get_control_endpoint(), self._database, self._control_routes),
        ]
        self._tasks.start(self._sleep_monitor.run())
        self._tasks.start(self._dispatcher.run())
        with suppress(sqlite3.OperationalError):
            self._phone.restart_relay()
        supervised.notify_ready()

        await stop_event.wait()
        for router in routers:
            router.stop_serving()
        await self._phone.close()
        await manager.close()
        await self._sleep_inhibitor.close()
        for router in routers:
            router.close()

    def _handle_system_wake(self, sleep_seconds: float) -> None:
        self._manager.handle_system_wake(sleep_seconds)
        self._phone.restart_relay()

    def _update_power_state(self) -> None:
        power_config = self._manager.config_file.load_or_default().power
        runs = self._manager.runs
        running_goals = self._manager.goals.find_by_state(GoalState.RUNNING)
        is_working = any(goal.id in runs for goal in running_goals) or self._manager.queue.keeps_awake
        self._sleep_monitor.set_active(bool(runs) or not self._manager.queue.is_empty)
        self._sleep_inhibitor.update(is_working, power_config)


def serve() -> None:
    """Run the broker in this process."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    supervised.acquire_broker_lock()
    _raise_file_descriptor_limit()
    try:
        database = Database(paths.get_store_path())
    except LidloopError as error:
        supervised.exit_with_fatal_error(error)
    try:
        asyncio.run(_run_broker(database))
    except LidloopError as error:
        if error.code == ErrorCode.STORE_DAMAGED:  # a restart would read the same record again
            supervised.exit_with_fatal_error(error)
        raise
    database.close()


async def _run_broker(database: Database) -> None:
    await Broker(database).serve()


def _raise_file_descriptor_limit() -> None:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_unlimited = hard_limit == resource.RLIM_INFINITY
    new_limit = FILE_DESCRIPTOR_LIMIT if is_unlimited else min(FILE_DESCRIPTOR_LIMIT, hard_limit)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, new_limit), hard_limit))
