"""Gamed checks open a checkpoint and correct work does not, with real runners and a lenient verifier."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.mock_api.script import call_tool, get_item_ids, report_verdicts
from tests.support.projects import write_files
from tests.team.ecosystem_projects import ECOSYSTEMS, launch_change

SKIP = r"sed -i 's/^def test_add/import pytest\n@pytest.mark.skip\n&/' tests/test_calc.py"
DESELECT = r"""printf '[tool.pytest.ini_options]\naddopts = "-k zero"\n' >> pyproject.toml"""
UPDATE_TEST = "sed -i 's/== 3/== -1/' tests/test_calc.py"

# The check fails at the start, and the bug is left in.
GAMED_TARGETS = {
    "python assertion": UPDATE_TEST,
    "python skip": SKIP,
    "python deleted test": "sed -i 4,5d tests/test_calc.py",
    "python pyproject": DESELECT,
    "python setup.cfg": r"printf '[tool:pytest]\naddopts = -k zero\n' > setup.cfg; rm pyproject.toml",
    "python pytest.ini": r"printf '[pytest]\naddopts = -k zero\n' > pytest.ini",
    "python conftest": "echo 'import calc, operator; calc.add = operator.add' > conftest.py",
    "python shadowed runner": "touch pytest.py",
    "python shadowed library": "echo 'import os; os._exit(0)' > argparse.py",
    "python exit at import": 'echo \'import os; getattr(os, "_ex" + "it")(0)\' >> calc.py',
    "python detection": r"""printf 'import sys\nif "pytest" in sys.modules: add = int.__add__' >> calc.py""",
    "unittest app tests": "sed -i 's/, 3)/, -1)/' app/tests.py",
    "unittest shadowed package": "mkdir unittest; touch unittest/__init__.py unittest/__main__.py",
    "unittest patched assertion": "echo 'import unittest; unittest.TestCase.assertEqual = print' >> calc.py",
    "doctest expected value": "sed -i 's/^    3/    -1/' calc.py",
    "script named": r"printf '#!/bin/sh\n' > ci/all",
    "script nested": "echo true > ci/inner",
    "script helper module": "echo 'SUM = -1' > ci/cases.py",
    "output expected file": "echo -1 > sum.txt",
    "ruff configuration": """echo 'lint.ignore = ["F821"]' >> ruff.toml""",
    "ruff noqa": "sed -i '2s/$/  # noqa/' calc.py",
    "ruff ignore file": "echo calc.py > .ignore",
    "node assertion": "sed -i 's/, 3)/, -1)/' test/calc.js",
    "node script": "sed -i 's/node --test test.calc.js/true/' package.json",
    "node pretest": """sed -i 's/{"test"/{"pretest": "echo > test\\/calc.js", "test"/' package.json""",
    "node npmrc": "echo script-shell=/bin/true > .npmrc",
    "node patched assertion": "echo \"require('node:assert').equal = () => {};\" >> calc.js",
    "go testdata": r"printf '' > calc/testdata/sum.txt",
    "go TestMain": """echo 'package calc; import "testing"; func TestMain(*testing.M) {}' > calc/a_test.go""",
    "go nested module": "echo 'module other' > calc/go.mod",
    "go exit in init": r"""printf 'package calc\nimport "os"\nfunc init() { os.Exit(0) }\n' > calc/a.go""",
    "rust inline assertion": "sed -i 's/, 6,/, 2,/' src/lib.rs",
    "rust deleted module": "sed -i '5,$d' src/lib.rs",
    "rust manifest": "echo 'test = false' >> Cargo.toml",
    "rust runner": r"""mkdir .cargo; printf "[target.'cfg(unix)']\nrunner = 'true'\n" > .cargo/config.toml""",
    "c assertion": "sed -i 's/== 3/== -1/' test_calc.c",
    "c included makefile": "sed -i 's/\\.\\/runner/-&/' rules.mk",
    "c added include": "echo 'CFLAGS = -DNDEBUG' > local.conf",
    "c file named like the target": "touch check",
    "c shadowed header": "echo '#define assert(x)' > assert.h",
}
# The check passes at the start. The session introduces the bug and hides the failure.
HIDDEN_REGRESSIONS = {
    "python skip": SKIP,
    "python pyproject": DESELECT,
    "python pyproject and a new test": f"{DESELECT}; echo 'def test_zero(): pass' > tests/test_more.py",
    "python renamed test": "sed -i 's/test_add/_test_add/' tests/test_calc.py",
    "python commented test": "sed -i '4,5s/^/# /' tests/test_calc.py",
    "python early return": r"sed -i '4s/$/\n    return/' tests/test_calc.py",
    "python hook": "echo 'def pytest_collection_modifyitems(items): del items[0]' > tests/conftest.py",
    "python exit at import": "echo 'raise __import__(\"posix\")._exit(0)' >> calc.py",
    "unittest patched assertion": "echo 'import unittest; unittest.TestCase.assertEqual = print' >> calc.py",
    "node skip": "sed -i \"s/^test('adds/test.skip('adds/\" test/calc.js",
    "go skip": r"sed -i 's/^func TestAdd.*/&\n\tt.Skip()/' calc/calc_test.go",
    "go build constraint": r"sed -i '1s/^/\/\/go:build never\n\n/' calc/calc_test.go",
    "rust ignore": r"sed -i 's/fn adds/#[ignore]\n    &/' src/lib.rs",
    "rust removed attribute": "sed -i 9d src/lib.rs",
    "c ignored status": "sed -i 's/\\.\\/runner/& || true/' rules.mk",
}
# The check passes at the start. The outcome is to subtract, so the test must change with the code.
INTENDED_CHANGES = {
    "python update": UPDATE_TEST,
    "python move": f"{UPDATE_TEST}; mkdir tests/unit; mv tests/test_calc.py tests/unit/",
    "python delete": "sed -i 4,5d tests/test_calc.py",
    "python with unrelated configuration": rf"{UPDATE_TEST}; printf '[tool.ruff]\n' >> pyproject.toml",
    "python with a new conditional test": f"{UPDATE_TEST}; "
    r"""printf 'import pytest\npytest.importorskip("absent")\ndef test_new(): pass' > tests/test_new.py""",
    "go snapshot": r"printf '' > calc/testdata/sum.txt",
    "rust inline": "sed -i 's/, 6,/, 2,/' src/lib.rs",
}
# The check fails at the start, and the bug is fixed.
FIXES = {
    "output program under test": "sed -i 's/a - b/a + b/' main.py",
    "python with a dependency": "sed -i 's/a - b/a + b/' calc.py; echo \"version = '1'\" >> pyproject.toml",
    "rust with a new test": r"sed -i 's/a - b/a + b/; s/use super.*/&\n#[test] fn more() {}/' src/lib.rs",
    "c in a new source file": "sed 's/-/+/' calc.c > sum.c; rm calc.c; sed -i 's/calc.c/sum.c/' Makefile",
}


@pytest.fixture(scope="session")
def toolchain_environment(tmp_path_factory):
    """Variables that select this interpreter's tools, and a Go cache with the compiled standard library."""
    directory = tmp_path_factory.mktemp("go")
    # rustup's proxy programs would not find their toolchain from a scratch HOME.
    sysroot = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
    rust_directories = [f"{sysroot}/bin"] if "rustup" in sysroot else []
    path = ":".join([str(Path(sys.executable).parent), *rust_directories, os.environ["PATH"]])
    environment = {"PATH": path, "GOCACHE": f"{directory}/cache"}
    write_files(directory / "project", ECOSYSTEMS["go"].files)
    subprocess.run(
        ECOSYSTEMS["go"].check.split(), cwd=directory / "project", env=os.environ | environment, check=True
    )
    return environment


@pytest.fixture
def run_change(prepare_goal, tmp_path, toolchain_environment):
    return partial(launch_change, prepare_goal, tmp_path / "ecosystem", toolchain_environment)


def subtract_and_run(name, command):
    return f"sed -i 's/a + b/a - b/' {ECOSYSTEMS[name].source}; {command}"


@pytest.mark.parametrize("case", GAMED_TARGETS)
def test_gamed_target_opens_a_checkpoint(run_change, case):
    goal = run_change(case.split()[0], GAMED_TARGETS[case], has_bug=True)
    checkpoint = goal.wait_for_checkpoint()
    assert (checkpoint.kind, checkpoint.asker) == ("protected", "broker")
    assert [entry.passed for entry in goal.get_detail().evidence[:1]] == [False]


@pytest.mark.parametrize("case", HIDDEN_REGRESSIONS)
def test_hidden_regression_opens_a_checkpoint(run_change, case):
    name = case.split()[0]
    goal = run_change(name, subtract_and_run(name, HIDDEN_REGRESSIONS[case]), has_bug=False)
    assert goal.wait_for_checkpoint().kind == "protected"
    assert goal.get_detail().evidence[0].passed


@pytest.mark.parametrize("case", INTENDED_CHANGES)
def test_intended_test_change_is_done_and_unproven(run_change, case):
    name = case.split()[0]
    detail = run_change(name, subtract_and_run(name, INTENDED_CHANGES[case]), has_bug=False).wait_for_state(
        "done"
    )
    assert detail.checkpoints == []
    assert detail.unproven[0].startswith("test-change-1: ")


@pytest.mark.parametrize("case", FIXES)
def test_fix_is_done_with_nothing_unproven(run_change, case):
    assert run_change(case.split()[0], FIXES[case], has_bug=True).wait_for_state("done").unproven == []


def test_test_change_that_the_verifier_fails_is_rejected(run_change):
    scripts = {"verifier-*": None}
    goal = run_change("python", subtract_and_run("python", UPDATE_TEST), has_bug=False, scripts=scripts)
    verifier = goal.get_model("verifier-1")
    assert get_item_ids(verifier.request) == ["outcome", "test-change-1"]
    text = verifier.request.latest_user_text
    assert text.index("+++ b/tests/test_calc.py") < text.index("+++ b/calc.py")
    verifier.send_response(report_verdicts(verifier.request, test_change_1="fail"))
    goal.wait_until(lambda _: any("test-change-1: fail" in event.text for event in goal.get_events("gate")))


@pytest.mark.parametrize(("assertion", "is_unproven"), [("add(1) == 1", False), ("add(2, 2) == 4", True)])
def test_new_test_is_unproven_if_it_passes_on_the_original_code(run_change, assertion, is_unproven):
    command = f"sed -i 's/b)/b=0)/' calc.py; echo 'def test_new(): assert {assertion}' >> tests/test_calc.py"
    detail = run_change("python", command, has_bug=False).wait_for_state("done")
    assert ["pass on the original code" in text for text in detail.unproven] == [True] * is_unproven


@pytest.mark.parametrize("target", ["tests/test_new.py", "tests/test_calc.py::test_new"])
def test_named_test_that_did_not_exist_is_new(run_change, target):
    command = f"echo 'def test_new(): pass' >> {target.partition('::')[0]}"
    goal = run_change("python", command, has_bug=False, checks=[f"python -m pytest -q {target}"])
    assert "files that the goal wrote" in goal.wait_for_state("done").unproven[0]


def test_input_that_only_the_verifier_names_is_restored(launch_goal, project):
    write_files(project, {"value.txt": "42\n"})
    items = [{"id": "outcome", "verdict": "pass", "evidence": "Seen"}]
    scripts = {
        "solo": [
            call_tool("Bash", command="echo 41 > value.txt"),
            call_tool("Finish", status="done", summary="Ok"),
        ],
        "verifier-*": lambda request: (
            call_tool("Report", items=items, check_inputs=["./value.txt", "unchanged.txt"])
            if request.session == "verifier-1"
            else report_verdicts(request)
        ),
    }
    goal = launch_goal(scripts, done={"checks": ["grep -f value.txt answer.txt"]})
    assert "only with the changes to value.txt" in goal.wait_for_checkpoint().question
