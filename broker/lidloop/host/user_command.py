"""Runs the `[notify] command` of config.toml."""

import asyncio
import logging
import os
import signal
from contextlib import suppress

COMMAND_TIMEOUT_SECONDS = 30

logger = logging.getLogger(__name__)


async def run_user_command(command: str, event_json: bytes) -> None:
    """Run `command` in a shell with `event_json` on standard input, where it cannot alter the command."""
    child = await asyncio.create_subprocess_shell(
        command,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.DEVNULL,
        env={name: value for name, value in os.environ.items() if not name.startswith("ANTHROPIC_")},
        start_new_session=True,
    )
    try:
        async with asyncio.timeout(COMMAND_TIMEOUT_SECONDS):
            await child.communicate(event_json)
    except TimeoutError:
        logger.warning("[notify] command timed out after %d s: %s", COMMAND_TIMEOUT_SECONDS, command)
    else:
        if child.returncode:
            logger.warning("[notify] command exited with code %d: %s", child.returncode, command)
    finally:
        if child.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    await child.wait()
