"""A workspace for checks has the installed dependencies and no stale build product."""

import shutil

import pytest

from lidloop.workspace.build_products import BuildProductFinder
from tests.support.projects import make_project, write_files
from tests.support.workspaces import run_successfully, run_unchecked

C_PROJECT = {
    ".gitignore": "*.o\napp\n",
    "Makefile": "test: app\n\t./app\napp: main.o util.o\n\tcc -o app main.o util.o\n",
    "main.c": "int get_status(void);\nint main(void) { return get_status(); }\n",
    "util.c": "int get_status(void) { return 0; }\n",
}


async def open_clean_workspace(harness):
    await harness.project.discard_workspace("checks")
    return await harness.project.open_workspace("checks", harness.check_permission, clean=True)


@pytest.mark.skipif(not (shutil.which("make") and shutil.which("cc")), reason="needs make and cc")
async def test_object_file_does_not_replace_a_deleted_source(harness, layering):
    directory = make_project(harness.scratch_directory / "c", C_PROJECT)
    write_files(directory, {"util.o": "the user's"})
    workspace = await harness.start_goal(directory=directory)
    await run_successfully(await open_clean_workspace(harness), "make test")
    await harness.run_and_merge(workspace, "rm util.c")
    result = await run_unchecked(await open_clean_workspace(harness), "make test")
    assert "No rule to make target" in result.output
    assert (directory / "util.o").read_text() == "the user's"


async def test_products_of_setup_are_left_out_and_its_dependencies_are_kept(harness, layering):
    write_files(harness.project_directory, {".gitignore": "dist\nvendor\n*.o\n", "dist/users.js": ""})
    workspace = await harness.start_goal(setup=["mkdir -p vendor dist; touch vendor/a.o b.o dist/setup.js"])
    await workspace.run_setup(is_first_run=True)
    command = "git ls-files --others; test ! -e dist"
    assert await run_successfully(await open_clean_workspace(harness), command) == "vendor/a.o"


async def test_tracked_file_in_an_output_directory_does_not_expose_the_others(harness, layering):
    write_files(harness.project_directory, {".gitignore": "*.js\n", "dist/old.js": ""})
    await harness.run_and_merge(await harness.start_goal(), "echo new > dist/notes")
    assert await run_successfully(await open_clean_workspace(harness), "ls dist") == "notes"


async def test_read_permission_keeps_a_product(harness):
    write_files(harness.project_directory, {".gitignore": "dist\n", "dist/a.js": "built"})
    await harness.start_goal(read=["dist"])
    assert await run_successfully(await open_clean_workspace(harness), "cat dist/a.js") == "built"


EXTENSION = "pkg/_fast.cpython-315-x86_64-linux-gnu.so"


async def test_stale_extension_is_rebuilt(harness):
    python = f'#!/bin/sh\ntest "$*" = "setup.py build_ext --inplace" && cp fast.c {EXTENSION}'
    files = {".gitignore": "*.so", "setup.py": "", "fast.c": "old", "pkg/a.py": "", EXTENSION: "installed"}
    write_files(harness.project_directory, files | {".venv/bin/python": python})
    (harness.project_directory / ".venv/bin/python").chmod(0o755)
    workspace, contents = await harness.start_goal(), []
    for path in ("pkg/a.py", "fast.c"):
        await harness.run_and_merge(workspace, f"echo new > {path}")
        checkout = await open_clean_workspace(harness)
        await checkout.run_setup()
        contents.append(await run_successfully(checkout, f"cat {EXTENSION}"))
    assert contents == ["installed", "new"]


@pytest.mark.parametrize(
    ("path", "changed_path", "is_product"),
    [
        *((path, "", True) for path in (
            "util.o", "src/A.class", "old.pyc", "libx.so.1", "dist/index.js", "packages/a/lib/index.js",
            "target/classes/app.properties", "build/lib/pkg/a.py", "tsconfig.tsbuildinfo", "program",
            "cmake/x.dir/a.c.o", "target/debug/app",
        )),
        *((path, "", False) for path in (
            "pkg/_version.py", "lib/local_settings.py", "data/sample.csv", "Cargo.lock", "vendor/x/a.a",
            "pkg.egg-info/PKG-INFO", "a/node_modules/b/dist/b.js", "cmake/Makefile", "api_pb2.py", EXTENSION,
            "build/Release/addon.node", "target/debug/deps/liba.rlib", "gradle/wrapper/gradle-wrapper.jar",
        )),
        (EXTENSION, "pkg/other.py", False),
        (EXTENSION, "tests/input.c", False),
        (EXTENSION, "src/fast.c", True),
        (EXTENSION, "pkg/_fast.py", True),
        ("api_pb2.py", "proto/api.proto", True),
        ("src/util.js", "src/util.ts", True),
        ("parser.tab.c", "parser.y", True),
        ("table.json", "-table.yaml", True),
        ("config.json", "config.py", False),
        ("config.py", "config.py.example", False),
    ],
)  # fmt: skip
def test_classification_of_ignored_files(tmp_path, path, changed_path, is_product):
    markers = {"cmake/CMakeCache.txt": "", "target/debug/.fingerprint/x": ""}
    write_files(tmp_path, markers | {path: "\x7fELF" if path == "program" else ""})
    (tmp_path / path).chmod(0o755)
    deleted_paths = [changed_path[1:]] if changed_path.startswith("-") else []
    finder = BuildProductFinder(["lib"], [], deleted_paths or [changed_path], deleted_paths)
    assert (path in finder.find_products(tmp_path)) == is_product
