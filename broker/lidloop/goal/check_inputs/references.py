"""Finds the files that a check's command names, through shell scripts, Makefiles and package scripts."""

import json
import posixpath
import re
import shlex
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import pairwise

from lidloop.goal.check_inputs.conventions import InputKind

MAX_FOLLOWED_REFERENCES = 500
WRAPPERS = frozenset({
    "if", "then", "else", "elif", "do", "while", "!", "{", "env", "exec", "time", "timeout", "nice",
    "command", "xvfb-run", "uv", "uvx", "poetry", "pdm", "pipenv", "hatch", "bundle", "run", "npx",
    "cross-env", "c8", "nyc",
    "coverage",
})  # fmt: skip
SHELLS = frozenset({"sh", "bash", "dash", "zsh", "source", "."})
PACKAGE_MANAGERS = frozenset({"npm", "pnpm", "yarn", "bun", "npm-run-all", "run-s", "run-p"})
TEST_RUNNERS = frozenset(
    {"pytest", "unittest", "doctest", "mocha", "jest", "vitest", "ava", "tap", "bats", "rspec"}
)
CONFIGURATION_OPTIONS = frozenset({
    "-c", "--config", "--config-file", "--rcfile", "--cov-config", "--project", "--ignore-path", "--require",
    "--import", "--env-file", "--noxfile", "--settings",
})  # fmt: skip
MAKEFILE_NAMES = ("GNUmakefile", "makefile", "Makefile")

_INTERPRETER = re.compile(r"python[\d.]*|pypy3?|node|tsx|ts-node|deno|ruby|perl|php|lua|Rscript|go")
_CHECK_SCRIPT_NAME = re.compile(r"test|check|verif|valid|lint|smoke|grade|accept|\bci\b", re.IGNORECASE)
_TOOLING_DIRECTORY = re.compile(r"(?:^|/)\.?(?:scripts?|ci|tools|hack|checks?)$")
_SCRIPT_DIRECTORY = re.compile(r"""\$\(dirname [^()]*\)|\$\{0%/\*\}""")
_VARIABLE = re.compile(r"\$[({](\w+)[)}]|\$(\w+)")
_ASSIGNMENT = re.compile(r"^(?:export +)?(\w+) *[:?+]?= *(.*)$", re.MULTILINE)
_MAKE_RULE = re.compile(
    r"^([^\s:=#][^:=\n]*)::?(?!=)([^;\n]*)(.*(?:\n(?:\t.*|#.*|if.*|else.*|endif|))*)", re.MULTILINE
)
_MAKE_INCLUDE = re.compile(r"^ *[-s]?include +(.+)$", re.MULTILINE)


class ReferenceFinder:
    """Collects in `references` the paths or glob patterns that commands execute or take as configuration.

    A file that a command only reads, as `grep` or a compiler does, is the code under test.
    """

    def __init__(self, paths: frozenset[str], read_file: Callable[[str], Awaitable[str]]) -> None:
        self.references: dict[str, InputKind] = {}
        self._paths = paths
        self._read_file = read_file
        self._visited: set[tuple[str, ...]] = set()

    def get_kind(self, path: str) -> InputKind | None:
        matches = (kind for name, kind in self.references.items() if "*" in name and fnmatchcase(path, name))
        return self.references.get(path) or next(matches, None)

    async def follow_script(self, script: str, directory: str = "") -> None:
        """Follow every command of the shell `script`, which starts in `directory`."""
        for words, is_output_checked in _split_commands(_expand_variables(script, script)):
            if words[0] == "cd" and len(words) > 1:
                directory = self._resolve_path(directory, words[1])
            else:
                await self._follow_command(words, directory, is_output_checked)

    async def _follow_command(self, words: list[str], directory: str, is_output_checked: bool) -> None:
        while words[1:] and (posixpath.basename(words[0]) in WRAPPERS or re.match(r"\w+=|-|\d", words[0])):
            words = words[1:]
        program, arguments = posixpath.basename(words[0]), [*word.split("=", 1) for word in words[1:]]
        operands = [word for word in words[1:] if not word.startswith("-") and word != "run"]
        options = dict(pairwise(arguments))
        if program in SHELLS and (
            flag := next((name for name in options if re.fullmatch(r"-\w*c", name)), None)
        ):
            await self.follow_script(words[words.index(flag) + 1], directory)
            return
        if program not in ("grep", "cc", "gcc", "g++", "clang", "wc", "head"):
            for option in CONFIGURATION_OPTIONS & options.keys():
                self._add_reference(directory, options[option], InputKind.CONFIGURATION)
        if program in ("make", "gmake"):
            await self._follow_make(self._resolve_path(directory, options.get("-C", ".")), options, operands)
        elif program in PACKAGE_MANAGERS:
            await self._follow_package_scripts(directory, operands)
        elif program in ("diff", "cmp"):
            files = [name for name in operands if self._resolve_path(directory, name) in self._paths]
            if len(files) == 1:
                self._add_reference(directory, files[0], InputKind.TEST)
        elif program in TEST_RUNNERS or options.get("-m") in TEST_RUNNERS or "--test" in arguments:
            for operand in operands:
                is_doctest_module = operand.endswith(".py") and "doctest" in " ".join(words)
                if not is_doctest_module and not any(
                    options.get(name) == operand for name in ("--cov", "-m")
                ):
                    self._add_reference(directory, operand.partition("::")[0], InputKind.TEST)
        elif program in SHELLS or _INTERPRETER.fullmatch(program):
            module = options.get("-m", "").replace(".", "/")
            for name in [f"{module}.py", f"{module}/__main__.py"] if module else operands[:1]:
                if program != "go" or name.endswith(".go"):
                    await self._follow_program(directory, name, is_output_checked, program in SHELLS)
        elif "/" in words[0]:
            await self._follow_program(directory, words[0], is_output_checked, is_shell=False)

    async def _follow_program(
        self, directory: str, name: str, is_output_checked: bool, is_shell: bool
    ) -> None:
        path = self._resolve_path(directory, name)
        if is_output_checked and not _CHECK_SCRIPT_NAME.search(path):
            return  # another command judges its output, so it is the code under test
        self._add_reference(directory, name, InputKind.CONFIGURATION)
        if path not in self._paths or not self._visit("program", path):
            return
        text, parent = await self._read_file(path), posixpath.dirname(path)
        if is_shell or re.match(r"#!.*sh\b", text) or path.endswith(".sh"):
            await self.follow_script(_SCRIPT_DIRECTORY.sub(f"/{parent}", text), directory)
        elif _TOOLING_DIRECTORY.search(parent):
            words = set(re.findall(r"[\w-]+", text))
            for sibling in self._paths:
                if (
                    posixpath.dirname(sibling) == parent
                    and posixpath.basename(sibling).split(".")[0] in words
                ):
                    await self._follow_program("", sibling, is_output_checked=False, is_shell=False)

    async def _follow_make(self, directory: str, options: dict[str, str], operands: list[str]) -> None:
        text = ""
        for name in [options["-f"]] if "-f" in options else MAKEFILE_NAMES:
            text += await self._read_makefile(directory, name)
        text = re.sub(r"\$[({]MAKE[)}]", "make", text.replace("\\\n", " "))
        rules = _MAKE_RULE.findall(_expand_variables(text, text))
        first_targets = [names.split()[0] for names, _, _ in rules if not names.startswith(".")][:1]
        targets = [name for name in operands if name not in (options.get("-C"), options.get("-f"))]
        targets = [name for name in targets if not re.search(r"=|^\d+$", name)] or first_targets
        while targets:
            target = targets.pop()
            for names, prerequisites, recipe in rules:
                if target in names.split() and self._visit("make", directory, target, recipe, prerequisites):
                    if self._resolve_path(directory, target) not in self._paths and "." not in target:
                        # A new file with the name of a target makes that target up to date.
                        self._add_reference(directory, target, InputKind.CONFIGURATION)
                    targets += prerequisites.split()
                    for line in recipe.replace("$$", "$").splitlines():
                        await self.follow_script(line.lstrip("; \t@+-"), directory)

    async def _read_makefile(self, directory: str, name: str, depth: int = 0) -> str:
        """Return the text of the Makefile `name`, followed by the text of those that it includes."""
        self._add_reference(directory, name, InputKind.CONFIGURATION)
        path = self._resolve_path(directory, name)
        if path not in self._paths or depth > 3:
            return ""
        text = await self._read_file(path) + "\n"
        for included in " ".join(_MAKE_INCLUDE.findall(_expand_variables(text, text))).split():
            text += await self._read_makefile(directory, included, depth + 1)
        return text

    async def _follow_package_scripts(self, directory: str, operands: list[str]) -> None:
        path, scripts = self._resolve_path(directory, "package.json"), {}
        if path in self._paths:
            with suppress(ValueError, AttributeError, TypeError):
                scripts = dict(
                    json.loads((await self._read_file(path)).removeprefix("\ufeff")).get("scripts", {})
                )
        patterns = [
            prefix + ("test" if name == "t" else name) for name in operands for prefix in ("", "pre", "post")
        ]
        for name, script in scripts.items():
            if any(fnmatchcase(name, pattern) for pattern in patterns) and self._visit("package", path, name):
                await self.follow_script(str(script), directory)

    def _add_reference(self, directory: str, name: str, kind: InputKind) -> None:
        self.references.setdefault(self._resolve_path(directory, name), kind)

    def _resolve_path(self, directory: str, name: str) -> str:
        """Return `name` relative to the project. A leading variable or slash stands for the project."""
        name = re.sub(r"^\$[({]?\w+[)}]?/", "/", name)
        return posixpath.normpath(posixpath.join("/", directory, name)).lstrip("/")

    def _visit(self, *key: str) -> bool:
        """Record `key`, and return whether it is new and within `MAX_FOLLOWED_REFERENCES`."""
        is_new = key not in self._visited and len(self._visited) < MAX_FOLLOWED_REFERENCES
        self._visited.add(key)
        return is_new


def _expand_variables(text: str, definitions: str) -> str:
    values = {name: value.strip("\"'") for name, value in _ASSIGNMENT.findall(definitions)}
    for _ in range(2):
        text = _VARIABLE.sub(lambda match: values.get(match[1] or match[2], match[0]), text)
    return text


def _split_commands(script: str) -> Iterator[tuple[list[str], bool]]:
    """Yield the words of each simple command, and whether its output is captured, compared or searched."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            tokens = list(lexer)
        except ValueError:  # a quotation that continues on the next line
            tokens = line.split()
        has_comparison = bool(re.search(r"\b(?:grep|diff|cmp|jq)\b|(?:\btest|\[) .*\$\(", line))
        words: list[str] = []
        is_captured = False
        for token in [*tokens, ";"]:
            if token.strip("();<>|&") or not token:
                words.append(token)
                continue
            if words:
                yield words, has_comparison and (is_captured or token in ("|", ">", ">&"))
            words, is_captured = [], token.endswith("(")
