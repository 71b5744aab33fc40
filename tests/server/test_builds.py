"""Clients and brokers that run different code."""

import json
import shutil
from pathlib import Path

import pytest

import lidloop
from lidloop.errors import ErrorCode
from lidloop.host import paths, supervisor
from lidloop.protocol import control
from lidloop.protocol.frames import decode_reply, decode_result
from tests.support.errors import raises_error


@pytest.fixture
def package_copy(tmp_path):
    """Return a copy of the package, with new modification times."""
    source_directory = Path(lidloop.__file__).parent
    return shutil.copytree(source_directory, tmp_path / "lidloop", copy_function=shutil.copyfile)


def run_cli_from(package_directory, broker, *arguments):
    return broker.run_cli(*arguments, environment={"PYTHONPATH": str(package_directory.parent)})


def test_second_installation_of_the_same_code_is_accepted(broker, package_copy):
    assert broker.call(control.GetStatus()).is_same_build
    assert run_cli_from(package_copy, broker, "list").returncode == 0


def test_client_of_another_build_is_refused_but_can_message_and_stop(own_broker, broker, package_copy):
    with (package_copy / "server" / "main.py").open("a") as module_file:
        module_file.write("# changed\n")
    refused = run_cli_from(package_copy, broker, "list")
    assert refused.returncode == 1 and "lidloop broker stop" in refused.stderr
    status = json.loads(run_cli_from(package_copy, broker, "broker", "status", "--json").stdout)
    assert status["pid"] == broker.call(control.GetStatus()).pid
    with lidloop.Peer("reader") as reader:
        assert run_cli_from(package_copy, broker, "send", "--as", "ci", "reader", "Hello").returncode == 0
        assert reader.receive(0).text == "Hello"
    assert run_cli_from(package_copy, broker, "broker", "stop").returncode == 0
    assert not supervisor.is_broker_running()


def test_peer_of_another_version_gets_the_remedy(connect_raw_client):
    reply = connect_raw_client().call({"type": "Peers"}, version="99.0")
    assert reply["code"] == "build_mismatch"
    assert "99.0" in reply["error"] and "lidloop broker stop" in reply["error"]


@pytest.mark.parametrize("request_type", ["ListGoals", "ClaimNotices"], ids=["unchanged", "renamed"])
def test_control_request_without_a_build_id_is_refused(connect_raw_client, request_type):
    reply = connect_raw_client(paths.get_control_endpoint()).call({"type": request_type})
    assert reply["code"] == "build_mismatch"


def test_refusal_without_a_code_is_reported_as_a_build_mismatch():
    reply = decode_reply(b'{"id": 1, "error": "The versions differ."}')
    with raises_error(ErrorCode.BUILD_MISMATCH, "lidloop broker stop"):
        decode_result(control.ListGoals(), reply)
