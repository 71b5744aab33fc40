"""Every connection goes to a test's own loopback server. Other addresses are only classified."""

import socket

import pytest

from lidloop.sandbox import proxy
from lidloop.sandbox.hosts import is_listed, is_public
from lidloop.workspace.project import Project
from tests.support.http_servers import record_requests
from tests.support.workspaces import linux_only, run_successfully, run_unchecked

CURL = "curl -sS --noproxy ''"


@pytest.fixture
def server():
    with record_requests() as server:
        yield server


@pytest.fixture(autouse=True)
def resolved_names(monkeypatch):
    """Resolve every name to loopback without a DNS query, and record the names."""
    names, getaddrinfo = [], socket.getaddrinfo

    def resolve_to_loopback(host, *arguments, **options):
        names.append(host)
        return getaddrinfo("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_to_loopback)
    return names


@pytest.fixture
def public_loopback(monkeypatch):
    monkeypatch.setattr(proxy, "is_public", lambda address: True)


async def send_to_proxy(workspace, printf_format):
    """Send raw bytes to the proxy in one write, and return what it sends until it closes the connection."""
    exchange = "exec 3<>/dev/tcp/127.0.0.1/${HTTP_PROXY##*:}; cat request >&3; cat <&3"
    return await run_successfully(workspace, f"printf '{printf_format}' > request; {exchange}")


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.0.1", "100.64.0.1",
        "224.0.0.1", "::1", "::", "fe80::1", "fd00::1", "fec0::1", "::ffff:10.0.0.1", "64:ff9b::a00:1",
        "2002:a00:1::",
    ],
)  # fmt: skip
def test_local_and_private_addresses_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize("address", ["1.2.3.4", "2a00::1", "::ffff:1.2.3.4", "64:ff9b::102:304"])
def test_other_addresses_are_public(address):
    assert is_public(address)


@pytest.mark.parametrize(
    ("entry", "host", "port", "expected"),
    [
        ("a.test", "a.test", 8443, True),
        ("a.test:443", "a.test", 80, False),
        ("a.test", "b.a.test", 443, False),
        ("*.a.test", "b.a.test", 443, True),
        ("*.a.test", "evila.test", 443, False),
        ("localhost", "localhost", 80, False),
        ("localhost:80", "::1", 80, True),
        ("[fd00::1]:80", "fd00::1", 80, True),
    ],
)
def test_entry_matches_only_its_host_and_port(entry, host, port, expected):
    assert is_listed([entry], host, port) is expected


async def test_direct_connection_to_host_fails(harness, server):
    result = await run_unchecked(await harness.start_goal(), f"curl -s --noproxy '*' {server.url}")
    assert (result.exit_code, server.requests) == (7, [])


@pytest.mark.parametrize(
    "options", ["", "--http1.0", "--proxytunnel", "--proxytunnel --proxy1.0 $HTTP_PROXY"]
)
async def test_listed_host_is_reachable(harness, server, public_loopback, options):
    workspace = await harness.start_goal(network=["api.test"])
    assert (
        await run_successfully(workspace, f"{CURL} {options} 'http://api.test:{server.port}/a?b=c'")
        == "hello"
    )
    [request] = server.requests
    assert (request.target, request.headers["Host"]) == ("/a?b=c", f"api.test:{server.port}")
    assert harness.requested_targets == []


async def test_large_request_and_response_bodies_are_forwarded_unchanged(harness, public_loopback):
    workspace, body = await harness.start_goal(network=["api.test"]), bytes(range(256)) * 8000
    (await workspace.get_filesystem()).write_file(f"{workspace.root}/body", body)
    with record_requests(body=body) as server:
        command = f"{CURL} -H 'Expect: 100-continue' --data-binary @body http://api.test:{server.port}/"
        await run_successfully(workspace, f"{command} | cmp - body")
    assert [request.body for request in server.requests] == [body]


async def test_proxy_and_hop_by_hop_headers_are_not_forwarded(harness, server, public_loopback):
    workspace = await harness.start_goal(network=["api.test"])
    headers = "-U user:password -H 'Connection: X-Hop' -H 'X-Hop: 1' -H 'X-Kept: 1' -H 'Host: other.test'"
    await run_successfully(workspace, f"{CURL} {headers} http://api.test:{server.port}/")
    [request] = server.requests
    assert sorted(request.headers) == ["Accept", "Connection", "Host", "User-Agent", "X-Kept"]
    assert request.headers["Host"] == f"api.test:{server.port}"


async def test_credential_for_second_host_never_reaches_first_on_reused_connection(
    harness, server, public_loopback
):
    workspace = await harness.start_goal(network=["*.test"])
    with record_requests() as second:
        first_url, second_url = f"http://first.test:{server.port}/", f"http://second.test:{second.port}/"
        await run_successfully(
            workspace, f"{CURL} {first_url} --next --noproxy '' -H 'X-Token: t' {second_url}"
        )
    assert [request.headers["X-Token"] for request in server.requests] == [None]
    assert [request.headers["X-Token"] for request in second.requests] == ["t"]


async def test_pipelined_request_is_not_forwarded(harness, server, public_loopback):
    workspace = await harness.start_goal(network=["api.test"])
    template = r"GET http://{}/ HTTP/1.1\r\nHost: x\r\n\r\n"
    response = await send_to_proxy(
        workspace, template.format(f"api.test:{server.port}") + template.format("b.test")
    )
    assert (response.count("hello"), len(server.requests)) == (1, 1)


async def test_redirect_to_unlisted_host_is_denied(harness, server, public_loopback):
    workspace = await harness.start_goal(network=["api.test"])
    with record_requests(307, {"Location": f"http://other.test:{server.port}/"}) as redirector:
        result = await run_unchecked(
            workspace, f"{CURL} -L -H 'X-Token: t' http://api.test:{redirector.port}/"
        )
    assert "other.test" in result.notes[0]
    assert server.requests == []


async def test_unlisted_host_is_denied_without_dns_query_until_granted(
    harness, server, public_loopback, resolved_names
):
    workspace, endpoint = await harness.start_goal(network=["api.test"]), f"other.test:{server.port}"
    [denial] = (await run_unchecked(workspace, f"{CURL} --proxytunnel http://{endpoint}/")).notes
    assert f"{endpoint} (request r1)" in denial
    assert (server.requests, resolved_names) == ([], [])
    harness.granted_targets.add(endpoint)
    assert await run_successfully(workspace, f"{CURL} http://{endpoint}/") == "hello"


async def test_grant_is_checked_once_per_command(harness, server, public_loopback):
    workspace, url = await harness.start_goal(), f"http://other.test:{server.port}/"
    harness.granted_targets.add(f"other.test:{server.port}")
    assert await run_successfully(workspace, f"{CURL} {url} {url}") == "hellohello"
    assert len(harness.requested_targets) == 1
    harness.granted_targets.clear()
    assert (await run_unchecked(workspace, f"{CURL} {url}")).notes


async def test_listed_name_with_private_address_needs_its_own_grant(harness, server):
    workspace, command = (
        await harness.start_goal(network=["api.test"]),
        f"{CURL} http://api.test:{server.port}/",
    )
    assert "private address" in await run_successfully(workspace, command)
    assert (server.requests, harness.requested_targets) == ([], [f"localhost:{server.port}"])
    harness.granted_targets.add(f"localhost:{server.port}")
    assert await run_successfully(workspace, command) == "hello"


async def test_only_listed_host_port_is_relayed_for_plain_tcp(harness, server):
    with record_requests() as other:
        workspace = await harness.start_goal(network=[f"localhost:{server.port}"])
        template = "exec 3<>/dev/tcp/127.0.0.1/{} && printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3 && head -n 1 <&3"
        assert await run_successfully(workspace, template.format(server.port)) == "HTTP/1.1 200 OK"
        assert (await run_unchecked(workspace, template.format(other.port))).exit_code != 0
        assert other.requests == []


@linux_only
async def test_refused_host_port_gets_request_id_and_opens_without_restart_once_granted(harness, server):
    workspace, command = await harness.start_goal(), f"curl -sS {server.url}"
    [denial] = (await run_unchecked(workspace, command)).notes
    assert "request r1" in denial
    harness.granted_targets.add(f"localhost:{server.port}")
    await run_successfully(workspace, "true")
    harness.granted_targets.clear()  # like a single-use grant
    assert await run_successfully(workspace, command) == "hello"
    assert (await run_unchecked(workspace, command)).exit_code != 0


async def test_first_setup_reaches_any_public_host_and_later_setups_only_those(
    harness, server, public_loopback
):
    (harness.project_directory / "source").write_text("first.test")
    workspace = await harness.start_goal(setup=[f"{CURL} -f http://$(cat source):{server.port}/"])
    assert [result.exit_code for _, result in await workspace.run_setup(is_first_run=True)] == [0]
    assert (await run_unchecked(workspace, f"{CURL} http://first.test:{server.port}/")).notes

    later_workspace = await harness.open_workspace("later")
    assert [result.output for _, result in await later_workspace.run_setup()] == ["hello"]
    await run_successfully(later_workspace, "echo second.test > source; touch uv.lock")
    [(_, result)] = await later_workspace.run_setup(is_first_run=True)
    assert "second.test" in result.notes[0]


@pytest.mark.parametrize(("host", "is_allowed"), [("first.test", True), ("second.test", False)])
async def test_first_setup_on_a_result_reaches_only_the_hosts_of_its_goal(
    harness, server, public_loopback, tmp_path, host, is_allowed
):
    (harness.project_directory / "source").write_text("first.test")
    workspace = await harness.start_goal(setup=[f"{CURL} -f http://$(cat source):{server.port}/"])
    await workspace.run_setup(is_first_run=True)
    await harness.run_and_merge(workspace, f"echo {host} > source")
    successor = Project(tmp_path / "successor", harness.project._contract, harness.environment)
    try:
        await successor.take_snapshot(None, await harness.project.get_result_source(None))
        baseline = await successor.open_workspace("baseline", harness.check_permission)
        [(_, result)] = await baseline.run_setup(is_first_run=True)
        assert (result.exit_code == 0) == is_allowed
        assert successor.get_start_source().setup_hosts == [f"first.test:{server.port}"]
    finally:
        await successor.delete_all_data()


async def test_first_setup_cannot_reach_private_address(harness, server):
    workspace = await harness.start_goal(setup=[f"{CURL} -f http://inner.test:{server.port}/"])
    [(_, result)] = await workspace.run_setup(is_first_run=True)
    assert result.notes
    assert server.requests == []


async def test_malformed_request_gets_status_400(harness):
    workspace = await harness.start_goal()
    for request_line in (
        r"\xff",
        "CONNECT a:99999 HTTP/1.1",
        "GET /relative HTTP/1.1",
        "GET https://a.test/ HTTP/1.1",
        r"CONNECT a\x1b[2J:1 HTTP/1.1",
        r"POST http://a.test/ HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2",
    ):
        response = await send_to_proxy(workspace, rf"{request_line}\r\nHost: a\r\n\r\n")
        assert response.startswith("HTTP/1.1 400 ")
    assert harness.requested_targets == []


async def test_unreachable_listed_host_gets_status_502(harness, public_loopback):
    workspace = await harness.start_goal(network=["api.test"])
    with socket.socket() as unlistened:
        unlistened.bind(("127.0.0.1", 0))
        command = f"{CURL} -i http://api.test:{unlistened.getsockname()[1]}/"
        assert (await run_successfully(workspace, command)).startswith("HTTP/1.1 502 ")


async def test_permission_requests_stop_at_denied_host_limit(harness, monkeypatch):
    monkeypatch.setattr(proxy, "MAX_DENIED_HOSTS", 3)
    await run_successfully(await harness.start_goal(), f"{CURL} 'http://host[1-9].test/'")
    assert len(harness.requested_targets) == 3
