"""The MCP server's end of the wake socket. wake_client.py describes the protocol."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

from lidloop.integrations import wake_client
from lidloop.integrations.peer_session import PeerSession


@asynccontextmanager
async def serve_wake_socket(session: PeerSession) -> AsyncIterator[None]:
    socket_path = wake_client.get_socket_path()
    current_wake_task: asyncio.Task[None] | None = None

    async def send_wake_signal(writer: asyncio.StreamWriter) -> None:
        await session.wait_for_new_message()
        writer.write(wake_client.WAKE_SIGNAL)

    async def handle_hook(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal current_wake_task
        with closing(writer), suppress(ConnectionError):
            writer.write(f"{session.name}\n".encode())
            if await reader.readline() == wake_client.WAIT_REQUEST:
                # The agent starts a new hook after every turn, and only the newest one waits.
                release_waiting_hook()
                current_wake_task = wake_task = asyncio.create_task(send_wake_signal(writer))
                # A task that is cancelled before it starts never runs, so it cannot close the writer itself.
                wake_task.add_done_callback(lambda _: writer.close())
                try:
                    await reader.read()
                finally:
                    wake_task.cancel()

    def release_waiting_hook() -> None:
        if current_wake_task:
            current_wake_task.cancel()

    def exit_on_signal(signal_number: signal.Signals) -> None:
        # A normal exit would wait for the SDK's thread, which is blocked reading standard input.
        socket_path.unlink(missing_ok=True)
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)

    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signal_number, exit_on_signal, signal_number)
    with closing(await asyncio.start_unix_server(handle_hook, socket_path)):
        try:
            yield
        finally:
            release_waiting_hook()
            socket_path.unlink(missing_ok=True)
