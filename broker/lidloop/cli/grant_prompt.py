"""The terminal's offer of the grants that a failed preflight suggests."""

import sys
import termios
from typing import Literal

from lidloop.cli.follow.checkpoint_prompt import can_read_terminal
from lidloop.cli.formatting import format_preflight_failure
from lidloop.cli.output import print_lines
from lidloop.protocol.preflight import PreflightFailure

type GrantDecision = Literal["grant", "ignore", "cancel"]


def can_prompt() -> bool:
    return sys.stderr.isatty() and can_read_terminal()


def read_answer(question: str) -> str:
    """Ask `question` on the terminal, and return the answer in lowercase. End of input is "no"."""
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # discard input typed before the question appeared
    print(f"{question} ", end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().decode(errors="replace").strip().lower() or "no"


def prompt_for_grants(failure: PreflightFailure) -> GrantDecision:
    print_lines("", *format_preflight_failure(failure), to_stderr=True)
    decisions: dict[str, GrantDecision] = {"yes": "grant", "y": "grant", "no": "cancel", "n": "cancel"}
    if failure.can_ignore:
        decisions["without"] = "ignore"
    choices = "yes, no, or without (go ahead without it)" if failure.can_ignore else "yes or no"
    while (answer := read_answer(f"Grant that to this goal? Type {choices}:")) not in decisions:
        pass
    return decisions[answer]
