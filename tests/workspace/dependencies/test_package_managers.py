"""A session adds a dependency with each package manager that is installed, and the checks get it."""

import pytest

from tests.support.dependencies import (
    get_program_version,
    requires_program,
    run_in_clean_workspace,
    start_goal,
)
from tests.support.projects import write_files
from tests.support.registries import REGISTRY_URL
from tests.support.workspaces import linux_only, run_successfully

pytestmark = linux_only

PYPROJECT = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = []\n'
POETRY_SETTINGS = (
    f"[tool.poetry]\npackage-mode = false\n"
    f'[[tool.poetry.source]]\nname = "test"\nurl = "{REGISTRY_URL}/simple"\n'
)
CARGO_SETTINGS = (
    f'[source.crates-io]\nreplace-with = "test"\n[source.test]\nregistry = "sparse+{REGISTRY_URL}/crates/"\n'
)
GO_PROGRAM = 'package main\nimport name "example.test/alpha"\nfunc main() { println(name.Name) }\n'
POM = (
    "<project><modelVersion>4.0.0</modelVersion><groupId>test</groupId>"
    "<artifactId>{}</artifactId><version>1</version>{}</project>"
)
CASES = {
    "pnpm": (
        {"package.json": "{}", "pnpm-lock.yaml": "lockfileVersion: '9.0'\n"},
        "pnpm add alpha",
        "node node_modules/alpha",
    ),
    "yarn": ({"package.json": "{}", "yarn.lock": ""}, "yarn add alpha", "node node_modules/alpha"),
    "uv": (
        {"pyproject.toml": PYPROJECT, "uv.lock": 'version = 1\nrequires-python = ">=3.9"\n'},
        "uv add alpha",
        "uv run --locked python -c 'import alpha'",
    ),
    "poetry": (
        {"pyproject.toml": PYPROJECT + POETRY_SETTINGS, "poetry.lock": ""},
        "rm poetry.lock; poetry add alpha",
        "poetry run python -c 'import alpha'",
    ),
    "cargo": (
        {
            "Cargo.toml": '[package]\nname = "app"\nversion = "1.0.0"\nedition = "2021"\n',
            "src/main.rs": 'fn main() { println!("{}", alpha::NAME) }',
            ".cargo/config.toml": CARGO_SETTINGS,
        },
        "echo '[dependencies]\nalpha = \"1\"' >> Cargo.toml",
        "cargo run -q",
    ),
    "go": (
        {"go.mod": "module app\ngo 1.21\n", "main.go": GO_PROGRAM},
        "go get example.test/alpha",
        "go run .",
    ),
}


@pytest.mark.parametrize("program", [pytest.param(name, marks=requires_program(name)) for name in CASES])
async def test_an_added_dependency_reaches_the_checks(harness, registry, program):
    registry.publish_npm("beta", "1.0.0")
    if program == "cargo" and get_program_version("cargo") < (1, 68):
        pytest.skip("needs a cargo that supports sparse registries")
    registry.publish_npm("alpha", "1.0.0", dependencies={"beta": "1"})
    registry.publish_wheel("beta", "1.0.0")
    registry.publish_wheel("alpha", "1.0.0", ["beta"])
    registry.publish_crate("alpha", "1.0.0")
    registry.publish_go_module("example.test/alpha", "v1.0.0")
    files, add_command, check = CASES[program]
    workspace = await start_goal(harness, registry, files)
    await run_successfully(workspace, add_command)
    output = await run_in_clean_workspace(harness, workspace, check)
    assert output.endswith(("alpha 1.0.0", "alpha v1.0.0"))
    assert harness.requested_targets == []


@requires_program("mvn")
async def test_maven_gets_an_artifact_that_a_changed_pom_names(harness, registry):
    registry.add_file(
        f"{REGISTRY_URL}/maven/test/alpha/1/alpha-1.pom", POM.format("alpha", "<packaging>pom</packaging>")
    )
    mirror = f"<mirror><id>test</id><mirrorOf>*</mirrorOf><url>{REGISTRY_URL}/maven</url></mirror>"
    write_files(harness.home, {".m2/settings.xml": f"<settings><mirrors>{mirror}</mirrors></settings>"})
    harness.environment["MAVEN_OPTS"] = f"-Duser.home={harness.home}"  # Java ignores HOME
    workspace = await start_goal(harness, registry, {"pom.xml": POM.format("app", "")})
    parent = "<parent><groupId>test</groupId><artifactId>alpha</artifactId><version>1</version></parent>"
    await run_successfully(workspace, f"echo '{POM.format('app', parent)}' > pom.xml")
    assert "BUILD SUCCESS" in await run_in_clean_workspace(harness, workspace, "mvn -B validate")
