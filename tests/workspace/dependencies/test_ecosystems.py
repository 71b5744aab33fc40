"""What reaches the download sandbox, and which changes need an installation."""

import json

import pytest

from lidloop.workspace.dependencies.manifests import ECOSYSTEMS, find_install_roots

PYTHON, CARGO, GO, MAVEN, NODE = ECOSYSTEMS
NPM_MANIFEST = {
    "scripts": {"preinstall": "unsafe"},
    "packageManager": "yarn@https://unsafe.test/yarn.js",
    "dependencies": {
        "kept": "^1.2 || 2.x", "a": "git+https://unsafe.test/a", "b": "unsafe/b", "c": "file:unsafe",
        "d": "./unsafe", "e": "unsafe.tgz", "f": "exec:unsafe.js", "g": "patch:g@1#unsafe",
    },
    "overrides": {"kept": {"h": "github:unsafe/h"}},
    "pnpm": {"configDependencies": {"unsafe": "1"}},
}  # fmt: skip
PYPROJECT = """
[build-system]
build-backend = "unsafe"
[project]
name = "app"
dynamic = ["unsafe"]
dependencies = ["kept>=1", "a @ git+https://unsafe.test/a", "b[extra]@file:///unsafe"]
[tool.uv.sources]
c = { path = "unsafe" }
d = [{ url = "https://unsafe.test/d.tar.gz" }]
[tool.poetry.dependencies]
e = { git = "https://unsafe.test/e" }
[tool.poetry.requires-plugins]
unsafe = "*"
"""
CARGO_MANIFEST = """
[package]
name = "app"
build = "unsafe.rs"
[dependencies]
kept = "1"
a = { git = "https://unsafe.test/a" }
"""


@pytest.mark.parametrize(
    ("ecosystem", "files"),
    [
        (NODE, {"package.json": json.dumps(NPM_MANIFEST), "pnpm-workspace.yaml": "pnpmfile: unsafe.cjs"}),
        (
            PYTHON,
            {
                "pyproject.toml": PYPROJECT,
                "setup.py": "unsafe()",
                "requirements.txt": "-i https://unsafe.test\n./unsafe\nunsafe.tar.gz",
            },
        ),
        (CARGO, {"Cargo.toml": CARGO_MANIFEST}),
        (GO, {"go.mod": "toolchain unsafe\nrequire example.test/kept v1.0.0\nreplace a => ./unsafe\n"}),
        (
            MAVEN,
            {
                "pom.xml": "<extension>unsafe</extension><dependency><groupId>g</groupId>"
                "<artifactId>kept</artifactId><version>1</version></dependency>"
            },
        ),
    ],
)
def test_only_registry_packages_reach_the_download_sandbox(ecosystem, files):
    files = {path: text.encode() for path, text in files.items()}
    script = ecosystem.build_download_script({}, files, [])
    inputs = script + b"".join(ecosystem.sanitize_files(files).values()).decode()
    assert "kept" in inputs and "unsafe" not in inputs


@pytest.mark.parametrize(
    ("ecosystem", "command", "packages"),
    [
        (NODE, "npm i -D a@^2 @scope/b ./c d/e https://other.test/f --registry=x", ["a@^2", "@scope/b"]),
        (NODE, "pnpm --filter app add a", ["a"]),
        (NODE, "npm test add", []),
        (PYTHON, "python -m pip install -r list.in -e . a[b]>=1 c.whl", ["a[b]>=1"]),
        (PYTHON, "uv add --group test a", ["a"]),
        (PYTHON, "poetry add a@^2", ["a"]),
        (CARGO, "cargo add a@1 --features b", ["a@1"]),
        (GO, "go get example.test/a@v1.0.0 ./...", ["example.test/a@v1.0.0"]),
    ],
)
def test_packages_are_read_from_a_command(ecosystem, command, packages):
    assert ecosystem.parse_command(command.split()) == packages


@pytest.mark.parametrize(
    ("ecosystem", "path", "old", "new", "is_changed"),
    [
        (NODE, "package.json", '{"version": "1"}', '{"version": "2", "scripts": {"a": "b"}}', False),
        (NODE, "package.json", "{}", '\ufeff{"devDependencies": {"a": "1"}}', True),
        (NODE, "yarn.lock", "a@1", "a@2", True),
        (PYTHON, "requirements.txt", "a==1\n", "\ufeff# comment\r\na==1 \n", False),
        (PYTHON, "pyproject.toml", "", "[tool.ruff]\nfix = true", False),
        (PYTHON, "pyproject.toml", "", '[dependency-groups]\ntest = ["a"]', True),
        (PYTHON, "setup.cfg", "", "[options]\ninstall_requires =\n  a>=1", True),
        (PYTHON, "setup.py", "", "names = ['a']\nsetup(install_requires=names)", True),
    ],
)
def test_only_a_dependency_change_is_installed(ecosystem, path, old, new, is_changed):
    assert bool(ecosystem.build_install_command({path: old.encode()}, {path: new.encode()})) == is_changed


def test_workspace_members_and_fixtures_are_not_install_roots():
    files = dict.fromkeys(
        ["packages/a/package.json", "tests/fixture/package.json", "site/package.json"], b"{}"
    )
    files["package.json"] = b'{"workspaces": ["packages/*"]}'
    roots = find_install_roots(files, "", ["node_modules", "packages/a/node_modules", "site/node_modules"])
    assert [root.prefix for root in roots] == ["", "site/"]
