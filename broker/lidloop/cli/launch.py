"""Submission of a new or amended contract to the broker, with the progress of its preflight."""

import contextlib
import sys
import threading

from lidloop.cli import formatting
from lidloop.cli.arguments import call_broker
from lidloop.cli.output import EXIT_DETACHED, CommandError, format_hanging_indent, print_lines
from lidloop.contract.amendments import add_to_contract
from lidloop.errors import LidloopError
from lidloop.protocol.client import Client
from lidloop.protocol.control import GetEvents, Launch, LaunchDemo, ListGoals
from lidloop.protocol.enums import EventKind, StateReason
from lidloop.protocol.launch_requests import Amend
from lidloop.protocol.meters import get_budget_meters
from lidloop.protocol.preflight import PreflightError, PreflightFailure, add_grants
from lidloop.protocol.records import GoalDetail
from lidloop.utils.text import format_single_line
lazy from lidloop.cli import grant_prompt

BATCH_PRINT_DELAY_SECONDS = 0.5  # a launch that reuses a preflight returns sooner, and prints no progress


class LaunchError(CommandError):
    """The goal could not be started or amended."""

    exit_code = 2


def send_with_preflight(
    request: Launch | LaunchDemo | Amend,
    goal_id: str,
    to_stderr: bool,
    after_seq: int = 0,
    print_delay_seconds: float = 0,
) -> GoalDetail:
    """Send `request` and print its progress. On a terminal, offer any grant that it lacks, and add it."""
    while True:
        try:
            with PreflightPrinter(goal_id, to_stderr, after_seq, print_delay_seconds):
                return call_broker(request)
        except PreflightError as error:
            if isinstance(request, LaunchDemo) or not (error.failure.grants and grant_prompt.can_prompt()):
                lines = [*formatting.format_preflight_failure(error.failure), error.remedy]
                raise LaunchError("\n".join(lines)) from error
            _resolve_denials(request, error.failure)
            after_seq = call_broker(ListGoals(ended=0)).seq
        except (LidloopError, OSError) as error:
            raise LaunchError(str(error)) from error


def _resolve_denials(request: Launch | Amend, failure: PreflightFailure) -> None:
    try:
        decision = grant_prompt.prompt_for_grants(failure)
    except KeyboardInterrupt:
        decision = "cancel"
    if decision == "cancel":
        raise LaunchError("Nothing was granted, and nothing has changed.")
    if decision == "ignore":
        request.ignore_denials = True
    elif isinstance(request, Launch):
        request.contract = add_to_contract(request.contract, add_grants({}, failure.grants))
    else:
        request.additions = add_grants(request.additions, failure.grants)


def launch_goal(
    request: Launch | LaunchDemo, to_stderr: bool, previous: GoalDetail | None = None
) -> GoalDetail:
    """Launch a goal and describe it, without repeating what was printed for the `previous` one."""
    try:
        goal = send_with_preflight(
            request, request.id, to_stderr, 0, BATCH_PRINT_DELAY_SECONDS if previous else 0
        )
    except KeyboardInterrupt:
        print_lines(
            "",
            f"Detached. Goal {request.id} starts if its preflight passes: see `lidloop list`.",
            to_stderr=to_stderr,
        )
        sys.exit(EXIT_DETACHED)
    limits = ", ".join(f"{meter.name} {meter.limit_text}" for meter in get_budget_meters(goal))
    has_same_checks = previous and previous.baseline_failures == goal.baseline_failures
    print_lines(
        *([] if has_same_checks else format_baseline_failures(goal)),
        *(
            format_hanging_indent("Warning: ", warning)
            for warning in goal.warnings
            if not previous or warning not in previous.warnings
        ),
        f"Goal {goal.id} {_describe_start(goal)}: {format_single_line(goal.title, 200)}",
        *([] if previous and previous.budget == goal.budget else [f"Its limits: {limits}."]),
        to_stderr=to_stderr,
    )
    return goal


def format_baseline_failures(goal: GoalDetail) -> list[str]:
    lines = [
        line for failure in goal.baseline_failures for line in formatting.format_command_failure(failure)
    ]
    return ["These checks fail before any work:", *lines] if lines else []


def _describe_start(goal: GoalDetail) -> str:
    if goal.reason == StateReason.TIMER and goal.start_at:
        return f"starts at {formatting.format_timestamp(goal.start_at)}"
    if goal.queue_position:
        return f"is number {goal.queue_position} in the queue" + (
            f", after {goal.after}" if goal.after else ""
        )
    return "has started"


class PreflightPrinter:
    """A context manager that prints preflight events from a thread while the caller waits for the launch."""

    def __init__(self, goal_id: str, to_stderr: bool, after_seq: int, delay_seconds: float) -> None:
        self._goal_id = goal_id
        self._to_stderr = to_stderr
        self._last_seq = after_seq
        self._print_lock = threading.Lock()
        self._thread = threading.Timer(delay_seconds, self._print_events)
        self._thread.daemon = True

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._thread.cancel()
        self._print_lock.acquire()  # never released, so that no preflight line follows later output

    def _print_events(self) -> None:
        # The launch request reports broker and output errors.
        with Client() as client, contextlib.suppress(LidloopError, OSError):
            while True:
                page = client.call(
                    GetEvents(self._goal_id, self._last_seq, wait=True, kinds=[EventKind.PREFLIGHT])
                )
                with self._print_lock:
                    print_lines(
                        *(f"Preflight: {format_single_line(event.text, 200)}" for event in page.events),
                        to_stderr=self._to_stderr,
                    )
                self._last_seq = page.seq
