"""MCP in both directions, with small and large inputs: `python -m tests.bench.mcp`

First a real `lidloop mcp` under the SDK's client, whose own time is counted. Then a goal's session that
uses an outside server.
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import mcp
import psutil

from lidloop import Peer
from lidloop.messaging.external_peers import MAX_PEER_COUNT
from lidloop.messaging.limits import MAX_UNREAD_COUNT
from lidloop.protocol import control
from tests.bench import large_inputs
from tests.bench.harness import BenchmarkHarness, TimedServer, format_milliseconds, print_table, run_broker
from tests.bench.messaging import LARGEST_TEXT, TEXT, fill_mailbox, register_peers
from tests.mock_api.script import call_tool
from tests.mock_api.server import MockApiServer
from tests.support.mock_models import MockModelRegistry
from tests.support.projects import write_files
from tests.tools.test_mcp import SCRIPT

RUN_COUNT = 5  # as many proposals as one agent may have open
GOAL_COUNT = 20
BACKLOGS = [
    (MAX_UNREAD_COUNT, "100 bytes", TEXT),
    (1000, "30 KB", LARGEST_TEXT[:30_000]),
    (100, "1 MiB", LARGEST_TEXT),
]
PROPOSAL = 'outcome = "{}"\ndone.checks = ["false"]'


class TimedMcpClient:
    """An MCP client. Each measurement adds a row with its time and the server's peak memory."""

    def __init__(self, client: mcp.Client) -> None:
        self.rows: list[list[str]] = []
        self._client = client
        (self._server,) = psutil.Process().children()

    async def call_tool(self, tool: str, **arguments) -> str:
        result = await self._client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        return result.content[0].text

    async def measure(
        self, title: str, expected_text: str, tool: str, prepare=lambda: None, **arguments
    ) -> None:
        seconds = []
        for _ in range(RUN_COUNT):
            prepare()
            start_time = time.perf_counter()
            text = await self.call_tool(tool, **arguments)
            seconds.append(time.perf_counter() - start_time)
            assert expected_text in text, text[:500]
        self.add_row(f"`{tool}`, {title}", format_milliseconds(median(seconds)), f"{len(text):,} characters")

    async def drain(self, title: str, count: int) -> None:
        start_time, calls = time.perf_counter(), 0
        while count:
            received_count = (await self.call_tool("read_mail")).count("\n\nFrom ")
            assert received_count, f"{count} messages never came"
            count, calls = count - received_count, calls + 1
        self.add_row(
            f"`read_mail`, {title}",
            format_milliseconds(time.perf_counter() - start_time),
            f"in {calls} calls",
        )

    def add_row(self, *cells: str) -> None:
        self.rows.append([*cells, f"{large_inputs.get_peak_rss(self._server):.0f} MiB"])
        Path(f"/proc/{self._server.pid}/clear_refs").write_text("5")  # resets the peak RSS


@asynccontextmanager
async def connect_client(harness: BenchmarkHarness) -> AsyncIterator[TimedMcpClient]:
    lidloop = str(Path(sys.executable).with_name("lidloop"))
    server = mcp.StdioServerParameters(
        command=lidloop, args=["mcp", "--as", "agent"], env=harness.environment, cwd=harness.project
    )
    async with mcp.Client(server) as client:
        await client.list_tools()
        yield TimedMcpClient(client)


async def measure_startup(harness: BenchmarkHarness) -> float:
    start_time = time.perf_counter()
    async with connect_client(harness):
        return time.perf_counter() - start_time


async def measure_messages(agent: TimedMcpClient) -> None:
    with Peer("other") as other:
        for title, text in {"100 bytes": TEXT, "1 MiB": LARGEST_TEXT}.items():
            await agent.measure(title, "Sent as", "send_message", to="other", message=text)
            await agent.measure(title, TEXT, "read_mail", prepare=partial(other.send, "agent", text))
    await agent.measure("an empty mailbox", "No new messages", "read_mail")
    for count, title, text in BACKLOGS:
        fill_mailbox("agent", count, text)
        await agent.drain(f"a backlog of {count:,} of {title}", count)


async def measure_lidloop_server(harness: BenchmarkHarness) -> list[list[str]]:
    starts = [await measure_startup(harness) for _ in range(5)]
    async with connect_client(harness) as agent:
        agent.add_row("Start to the list of tools", format_milliseconds(median(starts)), "")
        await agent.measure("1 peer", "You are agent", "list_peers")
        await measure_messages(agent)
        for title, outcome in {"a short one": "It is 42", "100,000 characters": "x" * 100_000}.items():
            await agent.measure(title, "has been asked", "propose_goal", goal_file=PROPOSAL.format(outcome))
            for checkpoint in harness.call(control.ListGoals()).checkpoints:
                harness.call(control.Answer(checkpoint.id, False))
        with TimedServer(0) as timed_server:
            goals = [harness.launch(timed_server.server) for _ in range(GOAL_COUNT)]
            timed_server.wait_until_finished(GOAL_COUNT)
            await agent.measure(f"{GOAL_COUNT} running goals", goals[0], "goal_status")
            harness.clear()
        for count in (100, MAX_PEER_COUNT):
            register_peers(count)
            await agent.measure(f"{count:,} names", "You are agent", "list_peers")
    return agent.rows


def measure_max_latency(harness: BenchmarkHarness, is_finished) -> float:
    """Return the broker's longest reply latency to another client until `is_finished()`."""
    max_latency = 0.0
    while not is_finished():
        start_time = time.perf_counter()
        harness.call(control.GetStatus())
        max_latency = max(max_latency, time.perf_counter() - start_time)
        time.sleep(0.01)
    return max_latency


def measure_external_server(harness: BenchmarkHarness) -> list[list[str]]:
    servers = {"mcpServers": {"sample": {"command": sys.executable, "args": [SCRIPT]}}}
    write_files(harness.project, {".mcp.json": json.dumps(servers)})
    cases = {"A small call": (call_tool("mcp__sample__add", a=40, b=2), "42")}
    # The SDK's server sends a result twice, as text and as structure, so 8 MB is near the limit.
    for size, expected_text in (1, "xxx"), (8, "xxx"), (50, "Request less data"):
        title = f"A result of {size} MB" + ", refused; the server starts again" * (expected_text != "xxx")
        cases[title] = call_tool("mcp__sample__text_of-size", size=size * 10**6), expected_text
    models, broker = MockModelRegistry(), harness.process
    with MockApiServer(models) as server, ThreadPoolExecutor(1) as thread:
        start_time = time.monotonic()
        harness.launch(server, permissions={"mcp": ["sample"]}, compaction={"window": "1M"})
        rows = [
            [
                "Launch, and start the server",
                format_milliseconds(models["solo"].request.received_at - start_time),
                "",
                "",
                "",
            ]
        ]
        for title, case in cases.items():
            cells = thread.submit(large_inputs.measure_step, models["solo"], broker, *case)
            waited = measure_max_latency(harness, cells.done)
            rows.append([title, *cells.result(), format_milliseconds(waited)])
        models.release()
    return rows


def main() -> None:
    with run_broker() as harness, patch.dict(os.environ, harness.environment, clear=True):
        print("Through `lidloop mcp`:\n")
        print_table(
            ["Measure", "Time", "Result", "The server's peak memory"],
            asyncio.run(measure_lidloop_server(harness)),
        )
    with run_broker() as harness:
        print("\nA goal's session that uses an outside server:\n")
        heading = ["Step", "Time to the next request", "Broker's CPU", "Broker's peak grew by"]
        print_table([*heading, "Another client's longest wait"], measure_external_server(harness))


if __name__ == "__main__":
    main()
