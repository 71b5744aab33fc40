import pytest

from tests.tools.harness import open_harness

FILES = {
    "a.py": "needle\n",
    "src/b.py": "x\r\nneedle: -v\r\n",
    "src/deep/c.ts": "needle\n",
    "src/[id] é.tsx": "",
    ".hidden/d.yml": "needle\n",
}


@pytest.fixture
async def harness(tmp_path):
    async with open_harness(tmp_path, FILES) as harness:
        await harness.run_shell(
            "mkdir -p ignored/lib; echo '*' > ignored/.gitignore; echo needle > ignored/lib/e.py"
        )
        yield harness


async def test_glob_lists_matching_files_and_skips_ignored_files(harness):
    expected = {
        "*.py": ["a.py", "src/b.py"],
        "./*.py": ["a.py"],
        "src/*": ["src/[id] é.tsx", "src/b.py"],
        "**/*.{ts,yml}": [".hidden/d.yml", "src/deep/c.ts"],
        "src/**/[!c].??": ["src/b.py"],
        "**/\\[id\\]*": ["src/[id] é.tsx"],
        f"{harness.project_directory}/src/deep/": ["src/deep/c.ts"],
        "**/*": sorted([*FILES, ".gitignore"]),
        "ignored/**/*.py": ["ignored/lib/e.py"],
    }
    assert {
        pattern: (await harness.call("Glob", pattern=pattern)).split("\n") for pattern in expected
    } == expected
    assert (await harness.call("Glob", pattern="nowhere/*")).startswith("No files")


async def test_grep_returns_file_line_number_and_text(harness):
    all_matches = [
        ".hidden/d.yml:1:needle",
        "a.py:1:needle",
        "src/b.py:2:needle: -v",
        "src/deep/c.ts:1:needle",
    ]
    assert (await harness.call("Grep", pattern="ne+dle")).split("\n") == all_matches
    assert await harness.call("Grep", pattern="needle", path="src", glob="*.ts") == all_matches[3]
    assert await harness.call("Grep", pattern="-v$", path="src/b.py") == all_matches[2]
    assert await harness.call("Grep", pattern="needle", path="ignored") == "ignored/lib/e.py:1:needle"
    assert "regex" in await harness.call_expecting_error("Grep", pattern="(")
    assert "not exist" in await harness.call_expecting_error("Grep", pattern="x", path="nowhere")


async def test_grep_supports_claude_code_options(harness):
    cases = [
        ({"pattern": "NEEDLE", "-i": True, "-n": False, "type": "ts"}, ["src/deep/c.ts:needle"]),
        ({"output_mode": "files_with_matches", "path": "src"}, ["src/b.py", "src/deep/c.ts"]),
        ({"pattern": ".", "output_mode": "count", "glob": "b.py"}, ["src/b.py:2"]),
        ({"-B": 1, "path": "src/b.py"}, ["src/b.py:1-x", "src/b.py:2:needle: -v"]),
        ({"pattern": "^x", "-C": 1}, ["src/b.py:1:x", "src/b.py:2-needle: -v"]),
        ({"pattern": "x.+dle", "multiline": True}, ["src/b.py:1:x", "src/b.py:2:needle: -v"]),
        ({"offset": 3}, ["src/deep/c.ts:1:needle"]),
    ]
    for options, expected in cases:
        assert (await harness.call("Grep", **{"pattern": "needle"} | options)).split("\n") == expected
    match, note = (await harness.call("Grep", pattern="needle", offset=1, head_limit=1)).split("\n")
    assert match == "a.py:1:needle"
    assert "There are more" in note


async def test_results_over_size_limit_are_truncated_with_note(harness):
    await harness.run_shell(
        "yes needle | head -c 20000000 > large; mkdir many; cd many; seq 600 | xargs touch"
    )
    for name, pattern in [("Grep", "needle"), ("Glob", "many/*")]:
        for max_result_bytes in (1000, 30_000):
            result = await harness.call(name, pattern=pattern, max_result_bytes=max_result_bytes)
            assert 500 < len(result.encode()) <= max_result_bytes
            assert "Narrow the pattern" in result
