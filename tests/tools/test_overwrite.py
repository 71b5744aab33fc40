"""Write never destroys content or formatting that the model has not seen."""

from contextlib import suppress

import pytest

from lidloop.tools.base import ToolError
from tests.mock_api.script import call_tool, emit_text
from tests.tools.harness import open_harness

UNREAD = "have not seen all of it"
CHANGED = "has changed since"


@pytest.fixture
async def harness(tmp_path):
    async with open_harness(tmp_path, {"f": "one\ntwo\nthree\n"}) as harness:
        yield harness


async def assert_write_is_refused(harness, cause, content="new\n", **options):
    original = await harness.run_shell("cat f")
    assert cause in await harness.call_expecting_error("Write", file_path="f", content=content, **options)
    assert await harness.run_shell("cat f") == original


async def assert_write_succeeds(harness, content="new\n", **options):
    assert await harness.call("Write", file_path="f", content=content, **options) == "Wrote f."
    assert await harness.run_shell("cat f") == content.encode()


@pytest.mark.parametrize(
    ("original", "content", "expected", "note"),
    [
        (b"a\r\nb\r\n", "x\ny\n", b"x\r\ny\r\n", "were kept"),
        (b"a\r\n", "x\r\ny\n", b"x\r\ny\r\n", "were kept"),
        (b"\xef\xbb\xbfa\n", "é\n", b"\xef\xbb\xbf\xc3\xa9\n", "were kept"),
        (b"\xef\xbb\xbfa\r\n", "\ufeffx\n", b"\xef\xbb\xbfx\r\n", "were kept"),
        (b"a", "x\n", b"x\n", "now ends with a newline"),
        (b"a\n", "x", b"x", "no longer ends with a newline"),
    ],
)
async def test_write_keeps_bom_line_endings_and_mode_and_reports_format(
    harness, original, content, expected, note
):
    await harness.run_shell("cat > f; chmod 750 f", original)
    await harness.call("Read", file_path="f")
    assert note in await harness.call("Write", file_path="f", content=content)
    assert await harness.run_shell("cat f") == expected
    assert (await harness.run_shell("ls -l f")).startswith(b"-rwxr-x---")


@pytest.mark.parametrize(
    ("original", "content", "cause"),
    [
        ("café\n".encode("latin-1"), "caf\ufffd\nmore\n", "not UTF-8"),
        ("ア\n".encode("shift_jis"), "ア\n", "not UTF-8"),
        ("a\n".encode("utf-16"), "a\n", "UTF-16"),
        (b"a\n\0", "a\n", "binary"),
        (b"a\r\nb\n", "a\nb\nc\n", "line endings"),
        (b"a\rb\r", "a\nb\n", "line endings"),
        (b"<!-- lidloop: x -->\n", "&lt;!-- lidloop: x -->\nmore\n", "&lt;"),
        (b"a\n", "\ud800", "surrogate"),
    ],
)
async def test_write_that_would_corrupt_file_is_refused_even_after_read(harness, original, content, cause):
    await harness.run_shell("cat > f", original)
    with suppress(ToolError):
        await harness.call("Read", file_path="f")
    await assert_write_is_refused(harness, cause, content)


async def test_read_hides_bom_only_at_start_of_file(harness):
    await harness.run_shell("cat > f", "\ufeffa\n\ufeffb\n".encode())
    assert await harness.call("Read", file_path="f") == "1\ta\n2\t\ufeffb"


async def test_write_of_unread_file_is_refused_until_read(harness):
    await harness.call("Grep", pattern="two")
    await assert_write_is_refused(harness, UNREAD)
    await harness.call("Read", file_path="f")
    await assert_write_succeeds(harness)


async def test_write_that_loses_nothing_needs_no_read(harness):
    await assert_write_succeeds(harness.create_other_session(), "one\ntwo\nthree\n")
    for command in (": > f", "rm f"):
        await harness.run_shell(command)
        await assert_write_succeeds(harness.create_other_session())


async def test_read_in_same_response_as_write_does_not_count(harness):
    await harness.call("Read", file_path="f")
    await assert_write_is_refused(harness, UNREAD, same_step=True)
    await assert_write_succeeds(harness)


async def test_partial_reads_permit_write_once_they_cover_every_line(harness):
    await harness.call("Read", file_path="f", limit=1)
    await harness.call("Read", file_path="f", offset=3)
    await assert_write_is_refused(harness, "from line 2,")
    await harness.call("Read", file_path="f", offset=2, limit=1)
    await assert_write_succeeds(harness)


async def test_read_truncated_by_result_size_does_not_permit_write(harness):
    await harness.run_shell("seq 500 > f")
    result = await harness.call("Read", file_path="f", max_result_bytes=1000)
    offset = int(result.removesuffix(".]").rpartition(" ")[2])
    await assert_write_is_refused(harness, f"from line {offset},")
    await harness.call("Read", file_path="f", offset=offset)
    await assert_write_succeeds(harness)


async def test_truncated_line_blocks_write_until_read_alone(harness):
    await harness.run_shell("cat > f", b"a\n" + b"x" * 5000 + b"\nb\n")
    await harness.call("Read", file_path="f")
    await assert_write_is_refused(harness, "from line 2,")
    await harness.call("Read", file_path="f", offset=2, limit=1)
    await assert_write_succeeds(harness)


async def test_write_of_file_too_large_to_read_is_refused(harness):
    await harness.run_shell("seq 300000 > f")
    await harness.call("Read", file_path="f")
    await assert_write_is_refused(harness, "too large")


async def change_by_command(harness):
    """Keep the size and the modification time."""
    await harness.run_shell("cp -p f old; printf 'one\\nTWO\\nthree\\n' > f; touch -r old f")


async def change_by_subagent(harness):
    await harness.create_other_session().call("Edit", file_path="f", old_string="two", new_string="TWO")


async def change_by_merge(harness):
    other = await harness.project.open_workspace("t2", lambda action: "h1")
    await other.run_command("printf 'one\\nTWO\\nthree\\n' > f", 60)
    await harness.project.merge_commit(await other.commit_changes("Change f"), "Change f")
    await harness.workspace.merge_latest_result()


@pytest.mark.parametrize("change_file", [change_by_command, change_by_subagent, change_by_merge])
async def test_change_since_read_blocks_write_and_survives_edit(harness, change_file):
    await harness.call("Read", file_path="f")
    await change_file(harness)
    await assert_write_is_refused(harness, CHANGED)
    await harness.call("Edit", file_path="f", old_string="one", new_string="1")
    assert await harness.run_shell("cat f") == b"1\nTWO\nthree\n"
    await assert_write_is_refused(harness, CHANGED)
    await harness.call("Read", file_path="f")
    await assert_write_succeeds(harness)


async def test_partial_reads_of_different_versions_are_not_combined(harness):
    await harness.call("Read", file_path="f", limit=2)
    await change_by_command(harness)
    await harness.call("Read", file_path="f", offset=3)
    await assert_write_is_refused(harness, "from line 1,")


async def test_own_write_and_edit_need_no_new_read(harness):
    await harness.call("Read", file_path="f")
    await harness.call("Edit", file_path="f", old_string="two", new_string="2\n2")
    await assert_write_succeeds(harness, "first\n")
    await assert_write_succeeds(harness, "second\n", same_step=True)


async def test_edit_of_unread_file_does_not_permit_write(harness):
    await harness.call("Read", file_path="f", limit=1)
    await harness.call("Edit", file_path="f", old_string="two\nthree\n", new_string="2")
    await assert_write_is_refused(harness, "Not written")


async def test_read_by_another_session_or_before_restart_does_not_permit_write(harness):
    await harness.call("Read", file_path="f")
    await assert_write_is_refused(harness.create_other_session(), UNREAD)


async def test_read_removed_by_compaction_does_not_permit_write(harness):
    await harness.call("Read", file_path="f")
    harness.first_step = harness.step + 1
    await assert_write_is_refused(harness, UNREAD)
    await harness.call("Read", file_path="f")
    await assert_write_succeeds(harness)


async def test_read_through_symlink_permits_write_to_its_target(harness):
    await harness.run_shell("ln -s f link")
    await harness.call("Read", file_path="link")
    await assert_write_succeeds(harness)


async def test_file_in_private_tmp_can_be_overwritten_after_read(harness):
    path = (await harness.run_shell('f=${TMPDIR:-/tmp}/notes; echo old > "$f"; printf %s "$f"')).decode()
    assert UNREAD in await harness.call_expecting_error("Write", file_path=path, content="new\n")
    await harness.call("Read", file_path=path)
    await harness.call("Write", file_path=path, content="new\n")
    assert await harness.run_shell(f"cat '{path}'") == b"new\n"


def test_solo_session_cannot_overwrite_subagents_edit_or_file_read_in_same_response(launch_goal):
    goal = launch_goal()
    solo, read = goal.get_model("solo"), call_tool("Read", file_path="answer.txt")
    write = call_tool("Write", file_path="answer.txt", content="42\n")
    assert UNREAD in solo.respond_and_wait(read + write).results[-1].text

    solo.send_response(call_tool("Agent", description="Edit", prompt="Add a comment"))
    subagent = goal.get_model("solo.1")
    subagent.call_expecting_success(
        "Edit", file_path="answer.txt", old_string="41", new_string="41 # comment"
    )
    subagent.send_response(emit_text("Done."))
    assert CHANGED in solo.call_expecting_error("Write", file_path="answer.txt", content="42\n")
    assert solo.call_expecting_success("Read", file_path="answer.txt") == "1\t41 # comment"
    solo.call_expecting_success("Write", file_path="answer.txt", content="42 # comment\n")
