"""Following a goal until it ends, pauses, or needs an answer that cannot be prompted for."""

import os
import sys
import time
from typing import NoReturn

from lidloop.cli import formatting
from lidloop.cli.follow.checkpoint_prompt import can_read_terminal, prompt_for_answer
from lidloop.cli.follow.display import PlainDisplay
from lidloop.cli.output import EXIT_DETACHED, format_section, format_table, print_json
from lidloop.host import supervisor
from lidloop.protocol.client import BrokerUnavailableError, Client
from lidloop.protocol.control import GetEvents, GetGoal
from lidloop.protocol.enums import (
    CheckpointState,
    GoalState,
    StateReason,
)
from lidloop.protocol.frames import Request
from lidloop.protocol.meters import add_elapsed_time
from lidloop.protocol.records import Checkpoint, GoalDetail
from lidloop.utils.text import format_single_line
lazy from lidloop.cli.follow.live import LiveDisplay

EXIT_CODES = {GoalState.DONE: 0, GoalState.FAILED: 1, GoalState.STOPPED: 1, GoalState.PAUSED: 3}
EXIT_NEEDS_ANSWER = 4
REFRESH_INTERVAL_SECONDS = 0.1  # limits the load that following puts on the broker


def create_display(to_stderr: bool) -> PlainDisplay:
    """Return the live display on a capable terminal, and the plain display otherwise."""
    display = PlainDisplay(to_stderr)
    return LiveDisplay(to_stderr) if display.stream.isatty() and os.getenv("TERM") != "dumb" else display


class GoalFollower:
    """Prints a goal's events and prompts for its checkpoints."""

    def __init__(self, goal: GoalDetail, display: PlainDisplay, after_seq: int = 0) -> None:
        self.goal = goal
        self.display = display
        self._last_seq = after_seq
        self._presented_checkpoint_ids: set[str] = set()
        self._client = Client(start=False)

    @property
    def can_prompt(self) -> bool:
        return self.display.stream.isatty() and can_read_terminal()

    def follow(self, print_goal: bool = False) -> NoReturn:
        """Follow the goal, then exit with the code for its state. `print_goal` first prints it as JSON."""
        exit_code = self.follow_until_exit()
        if print_goal:
            print_json(add_elapsed_time(self.goal))
        sys.exit(exit_code)

    def follow_until_exit(self) -> int:
        """Follow the goal, print its closing lines, and return the exit code for its state."""
        try:
            exit_code = self._print_until_exit()
        except KeyboardInterrupt:
            exit_code = EXIT_DETACHED
        except BrokerUnavailableError as error:
            message = f"The broker was stopped. Goal {self.goal.id} continues when it next starts."
            raise BrokerUnavailableError(f"{message} `lidloop watch {self.goal.id}` starts it.") from error
        finally:
            self.display.clear_status()
            self._client.close()
        self.display.print_lines("", *self._format_closing_lines(exit_code))
        return exit_code

    def present_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """Show an open checkpoint and prompt for its answer. Return whether it was answered."""
        self.display.print_lines("", *formatting.format_checkpoint(checkpoint))
        answered = self.can_prompt and prompt_for_answer(checkpoint, self.display, self._last_seq)
        self.display.print_lines(*([] if answered else [formatting.format_answer_commands(checkpoint)]), "")
        return answered

    def call[R](self, request: Request[R]) -> R:
        """Send `request`, retrying across a broker restart but not after `broker stop`."""
        while True:
            try:
                return self._client.call(request)
            except BrokerUnavailableError:
                if not supervisor.is_broker_running():
                    raise

    def _print_until_exit(self) -> int:
        while True:
            # The state is read first, so that every event that led to it is shown before we act on it.
            goal = self.goal = self.call(GetGoal(self.goal.id))
            has_new_events = self._print_new_events()
            if goal.state in EXIT_CODES:
                return EXIT_CODES[goal.state]
            if goal.queue_position and goal.remedy:  # only the user can lift what blocks it
                return EXIT_CODES[GoalState.PAUSED]
            if new_checkpoints := [
                checkpoint
                for checkpoint in self._get_open_checkpoints()
                if checkpoint.id not in self._presented_checkpoint_ids
            ]:
                self._presented_checkpoint_ids.add(new_checkpoints[0].id)
                self.display.clear_status()
                self.present_checkpoint(new_checkpoints[0])
                continue
            if (goal.state, goal.reason) == (
                GoalState.WAITING,
                StateReason.CHECKPOINT,
            ) and self._get_open_checkpoints():
                return EXIT_NEEDS_ANSWER
            self.display.show_status(goal)
            if has_new_events:
                time.sleep(REFRESH_INTERVAL_SECONDS)
            else:
                self.call(GetEvents(goal.id, self._last_seq, wait=True, limit=1))

    def _print_new_events(self) -> bool:
        previous_seq = self._last_seq
        while (page := self.call(GetEvents(self.goal.id, self._last_seq))).events:
            self.display.print_events(page.events)
            self._last_seq = page.seq
        return self._last_seq != previous_seq

    def _get_open_checkpoints(self) -> list[Checkpoint]:
        return [
            checkpoint for checkpoint in self.goal.checkpoints if checkpoint.state == CheckpointState.OPEN
        ]

    def _format_closing_lines(self, exit_code: int) -> list[str]:
        goal = self.goal
        lines = [formatting.format_headline(goal), f"Spent: {formatting.format_spending(goal)}"]
        if exit_code == EXIT_DETACHED:
            lines = [f"Detached. Goal {goal.id} continues."]
        elif exit_code == 0:
            lines += [goal.result_location] if goal.result_location else []
            lines += format_section(
                "Not proven:", [f"- {format_single_line(text, 1000)}" for text in goal.unproven]
            )
        return lines + format_section("Next:", format_table(formatting.get_next_steps(goal)))
