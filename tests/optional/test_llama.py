"""A real model on a third-party server. It is too weak for the task, so a limit must pause the goal.

Set LLAMA_SERVER to llama.cpp's `llama-server`, and LLAMA_MODEL to SmolLM2-135M-Instruct as a GGUF file.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection

import pytest

from tests.support.goals import OUTCOME
from tests.support.polling import wait_until
from tests.support.projects import CHECK, read_working_tree

SERVER_PATH, MODEL_PATH = os.getenv("LLAMA_SERVER"), os.getenv("LLAMA_MODEL")

pytestmark = pytest.mark.skipif(not (SERVER_PATH and MODEL_PATH), reason="needs LLAMA_SERVER and LLAMA_MODEL")


@pytest.fixture
def llama_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def is_ready():
        assert server.poll() is None
        connection = HTTPConnection("127.0.0.1", port)
        with closing(connection), suppress(ConnectionError):
            connection.request("GET", "/health")
            return connection.getresponse().status == 200

    command = [
        SERVER_PATH,
        "-m",
        MODEL_PATH,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-c",
        "8192",
        "--jinja",
    ]
    with subprocess.Popen([*command, "--threads", "1"]) as server:
        try:
            wait_until(is_ready)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.mark.timeout(900)
def test_a_model_that_cannot_do_the_work_pauses_the_goal_with_a_reason(llama_url, broker, project):
    broker.write_config("[model]\nprice = {input = 1, output = 1}\n")
    original_tree = read_working_tree(project)
    flags = ["--check", CHECK, "--solo", "--tokens", "60k", "--time", "10m", "--json"]
    result = subprocess.run(
        [sys.executable, "-m", "lidloop", "run", OUTCOME, *flags],
        cwd=project,
        env=broker.environment | {"ANTHROPIC_BASE_URL": llama_url},
        stdout=subprocess.PIPE,
    )
    goal = json.loads(result.stdout)
    assert (result.returncode, goal["state"]) == (3, "paused")
    assert goal["reason"] in ("stalled", "budget")
    assert goal["detail"]
    assert 0 < goal["spent"]["tokens"] <= goal["budget"]["tokens"]
    assert read_working_tree(project) == original_tree
