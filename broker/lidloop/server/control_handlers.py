"""The handlers of the control socket, which the tray app and the CLI use."""

import os
import time
from collections.abc import Awaitable

from lidloop._version import __version__
from lidloop.contract.types import BudgetAmounts
from lidloop.goal import notifications
from lidloop.goal.checkpoints import CheckpointStore, find_checkpoint
from lidloop.ledger import costs
from lidloop.orchestration import queries
from lidloop.orchestration.controller import GoalController
from lidloop.orchestration.draft import draft_contract
from lidloop.orchestration.launcher import GoalLauncher
from lidloop.orchestration.manager import GoalManager
from lidloop.orchestration.proposals import ProposalManager
from lidloop.protocol import control, spend
from lidloop.protocol.build import get_build_id
from lidloop.protocol.enums import CheckpointKind, CheckpointState
from lidloop.protocol.frames import Route
from lidloop.protocol.launch import GOAL_ID_LENGTH
from lidloop.protocol.records import Checkpoint, Goal, GoalDetail, Message, SpendSample

MAX_THREAD_MESSAGES = 5000


class ControlHandlers:
    """Maps each control request to the operation that performs it.

    A handler that needs no `await` is synchronous, because a task would queue behind every busy session.
    """

    def __init__(self, manager: GoalManager, launcher: GoalLauncher, proposals: ProposalManager) -> None:
        self._manager = manager
        self._launcher = launcher
        self._proposals = proposals
        self._controller = GoalController(manager)
        self._started_at = time.time()

    def get_routes(self) -> list[Route[object]]:
        return [
            *self._get_broker_routes(),
            *self._get_query_routes(),
            *self._get_command_routes(),
            *self._get_message_routes(),
            *self._get_spend_routes(),
        ]

    def _get_broker_routes(self) -> list[Route[object]]:
        manager = self._manager
        return [
            control.GetStatus.handled_by(self._get_status),
            control.Login.handled_by(self._login),
            control.Logout.handled_by(lambda request, _: manager.credentials.logout(request.url.rstrip("/"))),
            control.ClaimNotifications.handled_by(lambda *_: notifications.claim_pending(manager.events)),
        ]

    def _get_query_routes(self) -> list[Route[object]]:
        manager, find_store = self._manager, self._manager.find_store
        return [
            control.ListGoals.handled_by(lambda request, _: queries.get_overview(manager, request.ended)),
            control.GetGoal.handled_by(
                lambda request, _: queries.get_goal_detail(manager, find_store(request.goal))
            ),
            control.GetEvents.handled_by(self._get_events),
            control.GetTranscript.handled_by(
                lambda request, _: find_store(request.goal).open_archive(request.session).get_page(request)
            ),
            control.GetCost.handled_by(lambda request, _: queries.get_cost_report(find_store(request.goal))),
            control.GetSpendSamples.handled_by(self._get_spend_samples),
            control.GetDiff.handled_by(
                lambda request, _: queries.get_diff(
                    manager, find_store(request.goal), request.limit, since_review=request.since_review
                )
            ),
            control.GetPatch.handled_by(
                lambda request, _: queries.write_patch(
                    manager,
                    find_store(request.goal),
                    binary=request.binary,
                    since_review=request.since_review,
                )
            ),
            control.GetReport.handled_by(
                lambda request, _: queries.get_report(manager, find_store(request.goal))
            ),
        ]

    def _get_command_routes(self) -> list[Route[object]]:
        controller, find_store = self._controller, self._manager.find_store
        return [
            control.Launch.handled_by(self._launch_goal),
            control.LaunchDemo.handled_by(self._launch_demo),
            control.DraftContract.handled_by(lambda request, _: draft_contract(request, self._manager)),
            control.Pause.handled_by(lambda request, _: controller.pause_goal(find_store(request.goal))),
            control.Resume.handled_by(
                lambda request, _: controller.resume_goal(find_store(request.goal), request.environment)
            ),
            control.Stop.handled_by(self._stop_goal),
            control.Extend.handled_by(self._extend_budget),
            control.AddCorrection.handled_by(
                lambda request, _: controller.add_correction(find_store(request.goal), request.text)
            ),
            control.WithdrawCorrection.handled_by(
                lambda request, _: controller.withdraw_correction(
                    find_store(request.goal), request.correction
                )
            ),
            control.Answer.handled_by(self._answer_checkpoint),
            control.Apply.handled_by(lambda request, _: controller.apply_result(find_store(request.goal))),
            control.UndoApply.handled_by(lambda request, _: controller.undo_apply(find_store(request.goal))),
            control.Remove.handled_by(
                lambda request, _: controller.remove_goal(
                    find_store(request.goal), force=request.force, delete_branch=request.delete_branch
                )
            ),
        ]

    def _get_message_routes(self) -> list[Route[object]]:
        messages, find_store = self._manager.messages, self._manager.find_store
        return [
            control.ListThreads.handled_by(
                lambda request, _: messages.list_threads(request.goal and find_store(request.goal).id)
            ),
            control.GetThread.handled_by(self._get_thread),
            control.SendUserMessage.handled_by(
                lambda request, _: messages.send_user_message(request.to, request.text)
            ),
            control.MutePeer.handled_by(
                lambda request, _: messages.external_peers.set_muted(request.name, request.muted)
            ),
        ]

    def _get_spend_routes(self) -> list[Route[object]]:
        policy, handle_change = self._manager.daily_limit, self._controller.handle_daily_limit_change
        return [
            spend.GetSpendReport.handled_by(lambda *_: policy.ledger.build_report()),
            spend.GetDailyLimit.handled_by(lambda *_: policy.ledger.refresh_status()),
            spend.SetDailyLimit.handled_by(lambda request, _: handle_change(policy.set_limit(request.cost))),
            spend.RaiseDailyLimit.handled_by(
                lambda request, _: handle_change(policy.raise_limit(request.current_limit))
            ),
        ]

    def _get_status(self, *_: object) -> control.BrokerInfo:
        active_count = len(self._manager.runs)
        return control.BrokerInfo(os.getpid(), __version__, self._started_at, active_count, get_build_id())

    async def _login(self, request: control.Login, _: object) -> None:
        base_url = request.url.rstrip("/")
        await self._manager.model_clients.login(base_url, request.key, request.environment)
        self._controller.handle_key_change(base_url)

    def _get_events(self, request: control.GetEvents, _: object) -> Awaitable[control.EventPage]:
        # A full id is not looked up, because a goal in preflight has events but no record yet.
        if request.goal and len(request.goal) < GOAL_ID_LENGTH:
            request.goal = self._manager.find_store(request.goal).id
        return self._manager.events.read(request)

    async def _get_spend_samples(self, request: control.GetSpendSamples, _: object) -> list[SpendSample]:
        store = self._manager.find_store(request.goal)
        return costs.sample_cumulative_spend(await costs.load_charges(store.database, store.id))

    async def _launch_goal(self, request: control.Launch, _: object) -> GoalDetail:
        return queries.get_goal_detail(self._manager, await self._launcher.launch_goal(request))

    async def _launch_demo(self, request: control.LaunchDemo, _: object) -> GoalDetail:
        store = await self._launcher.launch_demo(request.id, dict(os.environ))
        return queries.get_goal_detail(self._manager, store)

    def _stop_goal(self, request: control.Stop, _: object) -> Goal | Awaitable[Goal]:
        store = self._manager.find_store(request.goal)
        goal = self._controller.stop_goal(store)
        return self._controller.wait_until_saved(store) if request.wait else goal

    def _extend_budget(self, request: control.Extend, _: object) -> Awaitable[Goal]:
        amounts = BudgetAmounts(request.seconds, request.tokens, request.cost)
        return self._controller.extend_budget(self._manager.find_store(request.goal), amounts)

    async def _answer_checkpoint(self, request: control.Answer, _: object) -> Checkpoint:
        checkpoint = find_checkpoint(self._manager.events, request.checkpoint)
        if checkpoint.state != CheckpointState.OPEN:
            return checkpoint
        if checkpoint.kind == CheckpointKind.PROPOSAL:
            return await self._proposals.answer_proposal(
                checkpoint, request, request.environment or self._manager.credentials.get_broker_environment()
            )
        if checkpoint.kind == CheckpointKind.EXTERNAL:
            return CheckpointStore(self._manager.events, "").answer(checkpoint, request)
        return self._controller.answer_checkpoint(checkpoint, request)

    def _get_thread(self, request: control.GetThread, _: object) -> Awaitable[list[Message]]:
        limit = min(request.limit, MAX_THREAD_MESSAGES)
        return self._manager.messages.get_thread(request.first_address, request.second_address, limit)
