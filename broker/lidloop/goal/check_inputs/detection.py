"""Determines which changes between the start commit and a result are changes to check inputs."""

import asyncio
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import PurePosixPath

from lidloop.contract.patterns import match_path
from lidloop.contract.types import DoneConfig
from lidloop.goal.check_inputs import build_files, conventions, disabled_tests, inline, manifests, redirects
from lidloop.goal.check_inputs.changes import FileChange, InputChange
from lidloop.goal.check_inputs.conventions import InputKind
from lidloop.goal.check_inputs.references import ReferenceFinder
from lidloop.workspace.revisions import RevisionStore

DOCUMENT_SUFFIXES = (".md", ".rst", ".txt", ".adoc")


@dataclass
class ChangedInputs:
    """The changes of a result that bear on the validity of its checks."""

    changes: list[InputChange] = field(default_factory=list)  # without `requested_paths`
    requested_paths: list[str] = field(default_factory=list)  # new tests that a check names
    protected_paths: list[str] = field(default_factory=list)  # those that `done.protect` names
    disabled_tests: dict[str, str] = field(default_factory=dict)  # the disabling text, by path
    runner_interference: dict[str, str] = field(default_factory=dict)  # the interfering code, by path
    has_code_changes: bool = False
    adds_tests: bool = False
    is_protection_enabled: bool = True

    def select_changes(self, kind: InputKind) -> list[InputChange]:
        return [change for change in self.changes if change.kind == kind]

    def list_paths(self) -> list[str]:
        """Return the paths of all changed inputs, with those of existing files first."""
        changes = sorted(self.changes, key=lambda change: change.file.old is None)
        paths = [*self.protected_paths, *(change.path for change in changes), *self.runner_interference]
        return list(dict.fromkeys(paths + self.requested_paths))


async def detect_changed_inputs(
    revisions: RevisionStore,
    done: DoneConfig,
    start_commit: str,
    commit: str,
    named_paths: Collection[str] = (),
) -> ChangedInputs:
    """Compare `commit` with `start_commit`. `named_paths` are further inputs that a verifier has named."""
    if done.protect == []:
        return ChangedInputs(is_protection_enabled=False)
    original_paths, texts = await asyncio.gather(
        revisions.list_paths(start_commit), revisions.read_changed_files(start_commit, commit)
    )
    references = ReferenceFinder(original_paths, partial(revisions.read_file, start_commit))
    for check in done.checks:
        await references.follow_script(check)
    files = [FileChange(path, old, new) for path, (old, new) in texts.items()]
    return await asyncio.to_thread(
        _Classifier(done, files, original_paths, references, named_paths).classify_files
    )


def is_extension(change: FileChange) -> bool:
    """Return whether `change` only adds to a file, and adds no suppression comment."""
    new, old = change.new or "", change.old or ""
    new_tokens = iter(re.findall(r"\w+|\S", new))
    retains_tokens = all(token in new_tokens for token in re.findall(r"\w+|\S", old))
    return change.new is not None and retains_tokens and inline.remove_added_suppressions(new, old) == new


@dataclass
class _Classifier:
    done: DoneConfig
    files: list[FileChange]
    original_paths: frozenset[str]
    references: ReferenceFinder
    named_paths: Collection[str]

    def classify_files(self) -> ChangedInputs:
        patterns = self.done.protected_patterns
        inputs = ChangedInputs(
            protected_paths=[file.path for file in self.files if match_path(patterns, file.path)]
        )
        for file in self.files:
            if not match_path(["**", *patterns], file.path):  # exempted by a negated pattern
                continue
            change = self._classify_file(file)
            if change:
                inputs.changes.append(change)
            if not change or change.restored is not None:
                inputs.has_code_changes = True
                is_document = file.path.endswith(DOCUMENT_SUFFIXES)
                if not is_document and (code := disabled_tests.find_runner_interference(file)):
                    inputs.runner_interference[file.path] = code
        tests = [change.file for change in inputs.select_changes(InputKind.TEST)]
        inputs.disabled_tests = disabled_tests.find_disabled_tests(tests, self.files)
        inputs.adds_tests = bool(
            {*disabled_tests.list_test_names(file.new) for file in tests}
            - {*disabled_tests.list_test_names(file.old) for file in tests}
        )
        inputs.requested_paths = self._find_requested_paths(inputs)
        requested_paths = set(inputs.requested_paths)
        inputs.changes = [change for change in inputs.changes if change.path not in requested_paths]
        return inputs

    def _classify_file(self, file: FileChange) -> InputChange | None:
        path, name = file.path, PurePosixPath(file.path).name
        kind = conventions.classify_path(path)
        if file.old is None and conventions.is_shadowing_path(path, self.original_paths):
            return InputChange(file, InputKind.CONFIGURATION)
        if redirects.has_dependency_redirect(file):
            return InputChange(file, kind or InputKind.CONFIGURATION)
        if name in manifests.MANIFEST_NAMES and not kind:
            return self._classify_manifest(file)
        if not kind and conventions.has_test_definitions(path, file.old or file.new or ""):
            kind = InputKind.TEST
        kind = kind or self.references.get_kind(path)
        if kind == InputKind.CONFIGURATION:
            return self._classify_configuration(file)
        if kind or path in self.named_paths:
            return InputChange(file, InputKind.TEST)
        return _classify_source(file)

    def _classify_manifest(self, file: FileChange) -> InputChange | None:
        if file.new is None:
            return InputChange(file, InputKind.CONFIGURATION)
        directory = file.path.removesuffix(PurePosixPath(file.path).name)
        if file.old is None and not any(path.startswith(directory) for path in self.original_paths):
            return None  # a new package, which configures no existing test
        restored = manifests.replace_check_keys(file.path, file.new, file.old or "")
        if restored == file.new:
            return InputChange(file, InputKind.CONFIGURATION) if file.path in self.named_paths else None
        if self._lists_only_tests(FileChange(file.path, restored, file.new)):
            return InputChange(file, InputKind.TEST, restored)
        return InputChange(file, InputKind.CONFIGURATION, restored)

    def _classify_configuration(self, file: FileChange) -> InputChange | None:
        if file.path not in self.named_paths and _is_file_list_change(file, self._compiled_sources):
            return None
        return InputChange(file, InputKind.TEST if self._lists_only_tests(file) else InputKind.CONFIGURATION)

    def _lists_only_tests(self, file: FileChange) -> bool:
        """Return whether `file` changes only to follow the tests and sources that were added or deleted."""
        return _is_file_list_change(file, self._compiled_sources + self._conventional_tests)

    @cached_property
    def _compiled_sources(self) -> list[FileChange]:
        files = (
            file for file in self.files if PurePosixPath(file.path).suffix in build_files.COMPILED_SUFFIXES
        )
        return [file for file in files if not conventions.classify_path(file.path)]

    @cached_property
    def _conventional_tests(self) -> list[FileChange]:
        return [file for file in self.files if conventions.classify_path(file.path) == InputKind.TEST]

    def _find_requested_paths(self, inputs: ChangedInputs) -> list[str]:
        """Return the new tests that a check names, with the new files that they may use."""
        words = {
            word.removeprefix("./").rstrip("/")
            for word in re.findall(r"[\w./-]+", " ".join(self.done.checks))
        }
        words |= {word.rpartition(".")[2] for word in words}
        new_directories = tuple(
            f"{word}/"
            for word in words
            if not any(path.startswith(f"{word}/") for path in self.original_paths)
        )
        has_tests = any(conventions.classify_path(path) == InputKind.TEST for path in self.original_paths)
        requested, supporting = list[str](), list[str]()
        for change in inputs.changes:
            file, is_test = change.file, change.kind == InputKind.TEST
            if file.path in inputs.disabled_tests or file.path.endswith("conftest.py"):
                continue
            new_names = disabled_tests.list_test_names(file.new) - disabled_tests.list_test_names(file.old)
            if file.old is not None:
                if is_test and new_names & words and is_extension(file):
                    requested.append(file.path)
            elif file.path in words and re.search(r"[./]", file.path):
                if is_test or not conventions.is_shadowing_path(file.path, self.original_paths):
                    requested.append(file.path)
            elif is_test and change.restored is None:
                module = file.path.removesuffix(".py").replace("/", ".")
                is_named = new_names & words or module in words or file.path.startswith(new_directories)
                (requested if is_named or (new_names and not has_tests) else supporting).append(file.path)
        return requested + supporting if requested else []


def _is_file_list_change(file: FileChange, listed_files: list[FileChange]) -> bool:
    added_paths = (other.path for other in listed_files if other.old is None)
    deleted_paths = (other.path for other in listed_files if other.new is None)
    return build_files.is_file_list_change(file, added_paths, deleted_paths)


def _classify_source(file: FileChange) -> InputChange | None:
    """Return the change to the inline tests and suppression comments of a source file, if there is one."""
    if file.new is None or file.path.endswith(DOCUMENT_SUFFIXES):
        return None
    old = file.old or ""
    with_original_tests = inline.replace_inline_tests(file.path, file.new, old)
    restored = inline.remove_added_suppressions(with_original_tests, old)
    if restored == file.new:
        return None
    is_loosened = file.old is not None and inline.adds_file_suppression(file.new, old)
    has_changed_tests = file.old is not None and with_original_tests != file.new
    transplanted = inline.replace_inline_tests(file.path, old, file.new) if has_changed_tests else None
    return InputChange(
        file, InputKind.CONFIGURATION if is_loosened else InputKind.TEST, restored, transplanted
    )
