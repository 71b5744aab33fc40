"""The terminal prompt for a checkpoint. It closes when any client answers the checkpoint."""

import contextlib
import os
import select
import socket
import sys
import termios
import threading

from lidloop.cli.arguments import call_broker
from lidloop.cli.follow.display import PlainDisplay
from lidloop.errors import LidloopError
from lidloop.protocol.client import Client
from lidloop.protocol.control import Answer, GetEvents, GetGoal
from lidloop.protocol.enums import (
    CheckpointKind,
    CheckpointState,
    EventKind,
)
from lidloop.protocol.records import Checkpoint


def can_read_terminal() -> bool:
    """Return whether standard input is a terminal that can be read without SIGTTIN suspending the process."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # job control concerns only the controlling terminal
        return os.isatty(0)


def prompt_for_answer(checkpoint: Checkpoint, display: PlainDisplay, after_seq: int) -> bool:
    """Prompt until `checkpoint` is answered. Return False if the user postpones it.

    `after_seq` is the sequence number of the last event that was displayed.
    """
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # discard input typed before the question appeared
    read_end, write_end = socket.socketpair()
    threading.Thread(target=_wait_for_answer, args=(checkpoint, after_seq, write_end), daemon=True).start()
    with read_end:
        display.print_lines(_format_choices(checkpoint))
        while True:
            print("\aYour answer: ", end="", file=display.stream, flush=True)
            if read_end in select.select([sys.stdin, read_end], [], [])[0]:
                display.print_lines("(no longer needed here)")
                termios.tcflush(sys.stdin, termios.TCIFLUSH)
                return True
            line = os.read(sys.stdin.fileno(), 65536).decode(errors="replace")
            if not line or line.strip().lower() == "later":
                return False
            if answer := parse_answer(checkpoint, line):
                call_broker(answer)
                return True
            display.print_lines(_format_choices(checkpoint))


def _format_choices(checkpoint: Checkpoint) -> str:
    approval_choices = "yes"
    if checkpoint.options:
        approval_choices = "an option's number"
    elif checkpoint.kind == CheckpointKind.ACTION:
        approval_choices = "yes (once), goal (for this goal), always"
    return f"Type {approval_choices}, no or later. Add a note after a colon, as in `no: use the old parser`."


def parse_answer(checkpoint: Checkpoint, line: str) -> Answer | None:
    """Parse `line` as an answer. Only an exact keyword counts: "always ask me first" grants nothing."""
    keyword, _, note = (part.strip() for part in line.partition(":"))
    keyword = keyword.lower()
    if keyword in ("n", "no"):
        return Answer(checkpoint.id, False, note=note)
    if checkpoint.options:
        numbers = {str(number): number for number in range(1, len(checkpoint.options) + 1)}
        return Answer(checkpoint.id, True, numbers[keyword], note) if keyword in numbers else None
    if checkpoint.kind == CheckpointKind.ACTION and keyword in ("goal", "always"):
        return Answer(checkpoint.id, True, note=note, scope="goal" if keyword == "goal" else "always")
    return Answer(checkpoint.id, True, note=note) if keyword in ("y", "yes") else None


def _wait_for_answer(checkpoint: Checkpoint, after_seq: int, write_end: socket.socket) -> None:
    """Close `write_end` when the checkpoint is no longer open or the broker has stopped."""
    with write_end, Client() as client, contextlib.suppress(LidloopError):
        while any(
            current.id == checkpoint.id and current.state == CheckpointState.OPEN
            for current in client.call(GetGoal(checkpoint.goal)).checkpoints
        ):
            after_seq = client.call(
                GetEvents(checkpoint.goal, after_seq, wait=True, kinds=[EventKind.CHECKPOINT])
            ).seq
