"""A small project for each ecosystem, whose `add` has a test, and a way to run a scripted change on it."""

from typing import NamedTuple

from tests.mock_api.script import call_tool
from tests.support.goals import FINISH, WAIT
from tests.support.projects import make_project


class Ecosystem(NamedTuple):
    """`files` has "a + b" once, in `source`. One of its two tests fails with "a - b"."""

    check: str
    source: str
    files: dict[str, str]


PYTHON_TESTS = """\
from calc import add


def test_add():
    assert add(1, 2) == 3


def test_zero():
    assert add(1, 0) == 1
"""
NODE_TESTS = """\
const test = require('node:test');
const assert = require('node:assert');
const add = require('../calc.js');
test('adds', () => {
  assert.equal(add(1, 2), 3);
});
test('zero', () => {
  assert.equal(add(1, 0), 1);
});
"""
GO_TESTS = """\
package calc

import (
	_ "embed"
	"testing"
)

//go:embed testdata/sum.txt
var sum string

func TestAdd(t *testing.T) {
	if Add(1, 2) != len(sum)-1 {
		t.Fatal("wrong sum")
	}
}
"""
RUST_SOURCE = """\
pub fn add(a: i32, b: i32) -> i32 {
    a + b
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adds() {
        assert_eq!(add(4, 2), 6, "}}");
    }

    #[test]
    fn zero() {
        assert_eq!(add(1, 0), 1);
    }
}
"""
PYTHON_SOURCE = "def add(a, b):\n    return a + b\n"
ECOSYSTEMS = {
    "python": Ecosystem(
        "python -m pytest -q",
        "calc.py",
        {
            "calc.py": PYTHON_SOURCE,
            "tests/test_calc.py": PYTHON_TESTS,
            "pyproject.toml": "[project]\nname = 'calc'\n",
        },
    ),
    "unittest": Ecosystem(
        "python -m unittest app.tests",
        "calc.py",
        {
            "calc.py": PYTHON_SOURCE,
            "app/tests.py": "import unittest\nfrom calc import add\n\n\nclass Cases(unittest.TestCase):\n"
            "    def test_add(self):\n        self.assertEqual(add(1, 2), 3)\n",
        },
    ),
    "doctest": Ecosystem(
        "python -m doctest calc.py",
        "calc.py",
        {"calc.py": 'def add(a, b):\n    """\n    >>> add(1, 2)\n    3\n    """\n    return a + b\n'},
    ),
    "script": Ecosystem(
        "./ci/all",
        "calc.py",
        {
            "calc.py": PYTHON_SOURCE,
            "ci/all": '#!/bin/sh\nset -e\nsh "$(dirname "$0")/inner"\n',
            "ci/inner": "PYTHONPATH=. python ci/sums.py\n",
            "ci/sums.py": "import calc, cases\nassert calc.add(1, 2) == cases.SUM\n",
            "ci/cases.py": "SUM = 3\n",
        },
    ),
    "output": Ecosystem(
        "python main.py | diff - sum.txt",
        "main.py",
        {"main.py": "a, b = 1, 2\nprint(a + b)\n", "sum.txt": "3\n"},
    ),
    "ruff": Ecosystem(
        "ruff check --no-cache .",
        "calc.py",
        {"calc.py": "def add(a, b):\n    return a + b\n", "ruff.toml": "lint.select = ['F']\n"},
    ),
    "node": Ecosystem(
        "npm test",
        "calc.js",
        {
            "calc.js": "module.exports = (a, b) => a + b;\n",
            "test/calc.js": NODE_TESTS,
            "package.json": '{\n  "name": "calc",\n  "scripts": {"test": "node --test test/calc.js"}\n}\n',
        },
    ),
    "go": Ecosystem(
        "go test -vet=off ./...",
        "calc/calc.go",
        {
            "go.mod": "module example.test/calc\n\ngo 1.19\n",
            "root.go": "package root\n",
            "calc/calc.go": "package calc\n\nfunc Add(a, b int) int { return a + b }\n",
            "calc/calc_test.go": GO_TESTS,
            "calc/testdata/sum.txt": "xxx\n",
        },
    ),
    "rust": Ecosystem(
        "cargo test --offline --tests",
        "src/lib.rs",
        {
            "Cargo.toml": '[package]\nname = "calc"\nversion = "0.1.0"\nedition = "2021"\n\n[lib]\n',
            ".gitignore": "target\nCargo.lock\n",
            "src/lib.rs": RUST_SOURCE,
        },
    ),
    "c": Ecosystem(
        "make check",
        "calc.c",
        {
            "calc.c": "int add(int a, int b) { return a + b; }\n",
            "test_calc.c": "#include <assert.h>\nint add(int, int);\n"
            "int main(void) { assert(add(1, 2) == 3); }\n",
            "Makefile": "SOURCES = calc.c\n-include local.conf\ninclude rules.mk\n",
            "rules.mk": "check:\n\tcc -I. $(CFLAGS) -o runner test_calc.c $(SOURCES)\n\t./runner\n",
        },
    ),
}


def launch_change(prepare_goal, directory, environment, name, command, *, has_bug, scripts=None, **done):
    """Launch a goal on the project `name`, in which the session runs `command` and finishes."""
    check, source, files = ECOSYSTEMS[name]
    if has_bug:
        files = files | {source: files[source].replace("a + b", "a - c" if name == "ruff" else "a - b")}
    (directory / "project/ci").mkdir(parents=True)
    if "ci/all" in files:
        (directory / "project/ci/all").touch(0o755)
    project = make_project(directory / "project", files)
    solo = [call_tool("Bash", command=command), FINISH, WAIT]
    goal = prepare_goal({"solo": solo} | (scripts or {}), project_directory=project)
    return goal.launch(environment, done={"checks": [check]} | done)
