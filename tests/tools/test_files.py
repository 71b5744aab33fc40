import asyncio
import re
from pathlib import Path

import pytest

from lidloop.contract.roles import Role
from lidloop.contract.types import Action
from lidloop.tools import filesystem
from lidloop.tools.base import ToolError
from tests.support.projects import read_working_tree, write_files
from tests.tools.harness import open_harness

FILES = {"a.txt": "one\ntwo\nthree", "private/b.txt": "canary\n", "docs/c.md": "two\n"}

with_and_without_sandbox = pytest.mark.parametrize("sandbox", [True, False])


@pytest.fixture
async def harness(tmp_path):
    async with open_harness(tmp_path, FILES) as harness:
        yield harness


@with_and_without_sandbox
async def test_host_project_path_maps_to_workspace_and_working_tree_is_unchanged(tmp_path, sandbox):
    async with open_harness(tmp_path, FILES, sandbox=sandbox) as harness:
        directory, name = harness.project_directory, "-new dir/it's $(x) é.txt"
        original_tree = read_working_tree(Path(directory))
        await harness.call("Write", file_path=f"{directory}/{name}", content="a\n")
        await harness.call("Edit", file_path=f"{directory}/a.txt", old_string="two", new_string="2")
        assert await harness.call("Read", file_path=name) == "1\ta"
        assert await harness.call("Read", file_path="docs/../a.txt") == "1\tone\n2\t2\n3\tthree"
        assert read_working_tree(Path(directory)) == original_tree


async def test_only_read_only_tools_are_parallel_and_idempotent(harness):
    names = [name for name, tool in harness.tools.items() if tool.parallel and tool.idempotent]
    assert names == ["Read", "Glob", "Grep"]
    assert not any(harness.tools[name].idempotent for name in ("Write", "Edit", "Bash"))


async def test_read_pagination_returns_each_line_once_within_size_limit(harness):
    await harness.run_shell("seq -f 'line é %g' 700 > long")
    lines, offset = [], 1
    while offset:
        result = await harness.call("Read", file_path="long", offset=offset, max_result_bytes=2000)
        assert len(result.encode()) <= 2000
        lines += re.findall(r"^\d+\t.*", result, re.MULTILINE)
        offset = int((re.findall(r"offset (\d+)", result) or [0])[0])
    assert lines == [f"{number}\tline é {number}" for number in range(1, 701)]
    assert "no line 701" in await harness.call("Read", file_path="long", offset=701)


async def test_read_truncates_huge_file_and_huge_line(harness):
    await harness.run_shell("yes 123456789 | head -c 50000000 > huge")
    await harness.run_shell("{ head -c 9000000 huge | tr -d '\\n'; echo; echo b; } > wide")
    assert (await harness.call("Read", file_path="huge")).endswith("offset 2001.]")
    assert await harness.call("Read", file_path="huge", offset=5_000_000) == "5000000\t123456789"
    assert (await harness.call("Read", file_path="wide")).endswith("with limit 1]\n2\tb")
    assert 10_000 < len(await harness.call("Read", file_path="wide", limit=1)) < 30_000
    error = await harness.call_expecting_error("Edit", file_path="huge", old_string="1", new_string="2")
    assert "too large" in error


async def test_path_that_is_not_a_text_file_is_refused_with_cause(harness):
    await harness.run_shell(
        "mkfifo pipe; ln -s nowhere broken; ln -s loop loop; printf 'a\\0b' > binary; : > empty"
    )
    causes = {"docs": "Glob", "no/such": "not exist", "pipe": "regular", "broken": "link", "loop": "link"}
    for path, cause in (causes | {"binary": "binary", "a\0": "NUL", "": "path is empty"}).items():
        assert cause in await harness.call_expecting_error("Read", file_path=path)
    for path in ("docs", "pipe", "broken", "a.txt/x"):
        assert await harness.call_expecting_error("Write", file_path=path, content="x")
    assert await harness.call("Read", file_path="empty") == "empty is empty."


@pytest.mark.parametrize(
    ("original", "old", "new", "expected"),
    [
        (b"\xef\xbb\xbfa\r\nb\r\nc", "a\nb", "x\ny\nz", b"\xef\xbb\xbfx\r\ny\r\nz\r\nc"),
        (b"a\r\nb\r\n", "b", "b\nc", b"a\r\nb\r\nc\r\n"),
        (b"a\r\nb\nc\nd\r\n", "b\nc", "x\ny", b"a\r\nx\ny\nd\r\n"),
        (b"a\nb\r\nc\r\n", "b\nc", "x\ny", b"a\nx\r\ny\r\n"),
        (b"caf\xe9 = 1\n", "= 1", "= \\1", b"caf\xe9 = \\1\n"),
    ],
)
async def test_edit_changes_only_the_match_and_keeps_mode(harness, original, old, new, expected):
    await harness.run_shell("cat > f; chmod 750 f", original)
    await harness.call("Edit", file_path="f", old_string=old, new_string=new)
    assert await harness.run_shell("cat f") == expected
    assert (await harness.run_shell("ls -l f")).startswith(b"-rwxr-x---")


async def test_ambiguous_or_corrupting_edit_leaves_file_unchanged(harness):
    for data, old, new, cause in [
        (b"a a", "a", "b", "occurs 2 times"),
        (b"a", "b", "c", "not in f"),
        (b"a", "", "c", "empty"),
        (b"a", "a", "a", "same"),
        (b"a", "a", "\ud800", "surrogate"),
        (b"caf\xe9 a", " a", " é", "not UTF-8"),
        ("ア=1".encode("shift_jis"), "A=1", "B=1", "not UTF-8"),
        ("a".encode("utf-16"), "a", "bb", "UTF-16"),
        ("中文".encode("utf-16"), "-N", "x", "UTF-16"),
    ]:
        await harness.run_shell("cat > f", data)
        assert cause in await harness.call_expecting_error(
            "Edit", file_path="f", old_string=old, new_string=new
        )
        assert await harness.run_shell("cat f") == data


async def test_concurrent_edits_through_symlink_are_all_applied_and_keep_symlink(harness):
    await harness.run_shell("ln -s a.txt link; ln -s docs/c.md .lidloop-draft")
    await asyncio.gather(
        *(
            harness.create_other_session().call(
                "Edit", file_path="link", old_string=letter, new_string=letter.upper(), replace_all=True
            )
            for letter in "ote"
        )
    )
    assert await harness.run_shell("cat a.txt; readlink link") == b"OnE\nTwO\nThrEEa.txt\n"
    assert await harness.run_shell("cat docs/c.md; find . -name '.lidloop*'") == b"two\n"


@with_and_without_sandbox
async def test_denied_file_is_inaccessible_to_every_tool_even_through_symlinks(tmp_path, sandbox):
    async with open_harness(
        tmp_path, FILES, deny=["Read(/private/**)", "Read(alias)"], sandbox=sandbox
    ) as harness:
        await harness.run_shell("mkdir -p private; echo canary > private/b.txt")
        await harness.run_shell("ln -s private/b.txt link; ln -s private directory; ln -s a.txt alias")
        for path in ("private/b.txt", "link", "directory/b.txt", "docs/../private/b.txt", "alias"):
            assert "forbids" in await harness.call_expecting_error("Read", file_path=path)
            assert "forbids" in await harness.call_expecting_error("Write", file_path=path, content="x")
            assert "forbids" in await harness.call_expecting_error("Grep", pattern=".", path=path)
        for path in (".", "private", "directory"):
            assert (await harness.call("Grep", pattern="canary", path=path)).startswith("No matches")
            assert (await harness.call("Glob", pattern="b.txt", path=path)).startswith("No files")
        assert harness.requested_actions == []


async def test_write_outside_contract_needs_grant_even_through_symlink(tmp_path):
    async with open_harness(tmp_path, FILES, write=["docs/"]) as harness:
        await harness.run_shell("ln -s .. docs/up")
        await harness.call("Read", file_path="a.txt")
        assert "request r1" in await harness.call_expecting_error(
            "Write", file_path="docs/up/a.txt", content="x"
        )
        assert await harness.run_shell("head -n 1 a.txt") == b"one\n"
        harness.granted_actions.add(Action("write", "a.txt"))
        await harness.call("Write", file_path="a.txt", content="x")
        assert await harness.run_shell("cat a.txt") == b"x"


async def test_grep_omits_files_outside_roles_read_patterns(tmp_path):
    async with open_harness(tmp_path, FILES, [Role("x", tools=["Read(docs/**)", "Grep"])]) as harness:
        assert await harness.call("Grep", pattern="two") == "docs/c.md:1:two"


@with_and_without_sandbox
async def test_file_tools_reach_only_workspace_and_readable_paths(tmp_path, sandbox):
    home = Path.home()
    write_files(home, {"shared/a": "shared\n", "private/a": "canary\n"})
    async with open_harness(tmp_path, FILES, read=[str(home / "shared")], sandbox=sandbox) as harness:
        await harness.run_shell(f"ln -s '{home}/private' link")
        assert await harness.call("Read", file_path="~/shared/a") == "1\tshared"
        for path in ("~/private/a", "link/a"):
            assert "canary" not in await harness.call_expecting_error("Read", file_path=path)
            assert "canary" not in await harness.call_expecting_error("Grep", pattern=".", path=path)
        for path in ("~/shared/a", "link/a"):
            error = await harness.call_expecting_error("Write", file_path=path, content="x")
            assert "outside the project" in error or "symlink" in error
        assert [(home / name).read_text() for name in ("shared/a", "private/a")] == ["shared\n", "canary\n"]
        assert "request" in await harness.call_expecting_error("Read", file_path="~/private/a")
        harness.granted_actions.add(Action("read", str(home / "private/a")))
        assert await harness.call("Read", file_path="~/private/a") == "1\tcanary"


@pytest.mark.parametrize(
    "text", ["", "\n", "a", "a\n\nb", "a\r\nb\r\n", "é" * 3000 + "\nb\n", "x\n" * 30_000], ids=len
)
async def test_direct_read_and_read_by_command_return_same_result(harness, monkeypatch, text):
    await harness.call("Write", file_path="f", content=text)
    cases = [
        {},
        {"offset": 2},
        {"limit": 1},
        {"offset": 2, "limit": 2},
        {"offset": 10**9},
        {"max_result_bytes": 900},
    ]
    direct_results = [await harness.call("Read", file_path="f", **arguments) for arguments in cases]
    monkeypatch.setattr(filesystem, "MAX_DIRECT_READ_BYTES", -1)
    assert [await harness.call("Read", file_path="f", **arguments) for arguments in cases] == direct_results


async def test_write_creates_directories_respects_modes_and_reaches_private_tmp(harness):
    await harness.call("Write", file_path="new/deep/f", content="1")
    temporary_file = (await harness.run_shell('printf %s "${TMPDIR:-/tmp}"')).decode() + "/lidloop-scratch"
    await harness.call("Write", file_path=temporary_file, content="2")
    await harness.call("Edit", file_path=temporary_file, old_string="2", new_string="3")
    assert await harness.run_shell(f"cat new/deep/f '{temporary_file}'; chmod 444 a.txt") == b"13"
    await harness.call("Read", file_path="a.txt")
    assert "Permission denied" in await harness.call_expecting_error("Write", file_path="a.txt", content="x")
    assert "outside" in await harness.call_expecting_error(
        "Write", file_path="/usr/lidloop-scratch", content="x"
    )


@with_and_without_sandbox
async def test_symlink_created_after_permission_check_is_not_followed(tmp_path, sandbox):
    outside = tmp_path / "outside"
    write_files(outside, {"c.md": "canary\n"})
    async with open_harness(tmp_path, FILES, sandbox=sandbox) as harness:
        files = filesystem.ToolFilesystem(harness.workspace, harness.guard)
        paths = [await files.resolve_for_write(path) for path in ("docs/c.md", "docs/new/f", "a.txt")]
        await harness.run_shell(f"rm -r docs a.txt; ln -s '{outside}' docs; ln -s '{outside}/c.md' a.txt")
        for path in paths:
            assert await files.read_small_file(path) is None
            with pytest.raises(ToolError):
                await files.update_file(path, lambda data: b"x", 1000)
            with pytest.raises(OSError):
                (await harness.workspace.get_filesystem()).write_file(path.real_path, b"x")
        await harness.run_shell("rm a.txt; mkfifo a.txt")
        assert await files.read_small_file(paths[-1]) is None
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("c.md", "canary\n")]


async def test_edit_of_ignored_file_or_dependency_changes_only_the_workspace(tmp_path):
    host_files = {"ignored/a": "original\n", "node_modules/p/a": "original\n"}
    async with open_harness(tmp_path, FILES | host_files | {"node_modules/.env": "KEY=canary\n"}) as harness:
        for path in host_files:
            await harness.call("Edit", file_path=path, old_string="original", new_string="edited")
            assert await harness.run_shell(f"cat {path}") == b"edited\n"
            assert Path(harness.project_directory, path).read_text() == "original\n"
        assert "canary" not in await harness.call_expecting_error("Read", file_path="node_modules/.env")
