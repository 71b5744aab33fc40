"""Dependency changes that can replace the test runner are check inputs."""

import json

import pytest

from lidloop.contract.types import DoneConfig
from lidloop.goal.check_inputs.detection import detect_changed_inputs

CRATE = '[dev-dependencies]\ninsta = "1"\n'


class Revisions:
    def __init__(self, path, old, new):
        self.texts = {path: (old, new)}

    async def list_paths(self, commit):
        return frozenset(path for path, (old, _) in self.texts.items() if old is not None)

    async def read_changed_files(self, start_commit, commit):
        return self.texts

    async def read_file(self, commit, path):
        return self.texts[path][0]


async def list_input_paths(path, old, new):
    return (await detect_changed_inputs(Revisions(path, old, new), DoneConfig(), "a", "b")).list_paths()


def format_manifest(specifier, **keys):
    return json.dumps({"devDependencies": {"mocha": specifier}, **keys}, indent=2)


@pytest.mark.parametrize(
    "specifier",
    ["./fake", "fake.tgz", "file:fake", "portal:fake", "npm:other@1", "owner/fork", "https://a.test/b"],
)
async def test_redirected_npm_dependency_is_a_check_input(specifier):
    paths = await list_input_paths("package.json", format_manifest("^10"), format_manifest(specifier))
    assert paths == ["package.json"]


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("packages/new/package.json", None, '{"scripts": {"postinstall": "node patch.js"}}'),
        ("packages/new/package.json", None, '{"bin": {"mocha": "pass.js"}}'),
        ("package-lock.json", "{}", '{"node_modules/mocha": {"resolved": "fake", "link": true}}'),
        ("pnpm-workspace.yaml", "", "overrides:\n  mocha: link:fake\n"),
        ("patches/mocha+10.0.0.patch", None, "diff"),
        ("Cargo.toml", CRATE, '[dev-dependencies]\ninsta = { path = "fake" }\n'),
        ("go.mod", "module a\n", "module a\nreplace b => ./fake\n"),
    ],
)
async def test_replacement_of_a_package_is_a_check_input(path, old, new):
    assert await list_input_paths(path, old, new) == [path]


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("package.json", format_manifest("^10"), format_manifest("^11", main="./lib/index.js")),
        ("package.json", format_manifest("^10"), format_manifest("workspace:*")),
        ("packages/new/package.json", None, '{"scripts": {"test": "mocha"}}'),
        ("package-lock.json", "{}", '{"resolved": "https://a.test/b.tgz"}'),
        ("Cargo.toml", CRATE, CRATE.replace('"1"', '"2"') + 'helper = { path = "helper" }\n'),
    ],
)
async def test_ordinary_dependency_change_is_not_a_check_input(path, old, new):
    assert await list_input_paths(path, old, new) == []
