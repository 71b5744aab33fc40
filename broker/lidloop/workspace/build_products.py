"""Finds the build products among ignored files, so that a clean checkout can leave them out.

Dependencies, local settings and data are kept. So is generated code whose source a result has not changed.
"""

import os
import re
import shutil
import stat
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from lidloop.sandbox.secrets import FIXTURE_DIRECTORIES
from lidloop.workspace.git.source_directories import AMBIGUOUS_DIRECTORY_PATTERN

DEPENDENCY_DIRECTORIES = frozenset({
    "node_modules", "bower_components", "vendor", "third_party", "deps", "_deps", "Pods", "__pypackages__",
    "vcpkg_installed", ".yarn", ".bundle", ".eggs", ".tox", ".nox", ".pixi", ".direnv", ".terraform", ".mvn",
    ".husky", ".venv",
})  # fmt: skip
DEPENDENCY_MARKERS = ("pyvenv.cfg", "conda-meta")
OUTPUT_DIRECTORY_PATTERN = re.compile(
    r"[._]?(build|dist)|out|target|obj|cmake-build-.+|htmlcov|_site|zig-out|\.(libs|deps|next|gradle|output)"
)
# These build systems need their configured directory, and rebuild each product that is missing from it.
CONFIGURED_DIRECTORY_MARKERS = ("CMakeCache.txt", "build.ninja", "config.status")
COMPILED_NAME_PATTERN = re.compile(
    r".+\.(o|obj|a|lo|la|lib|so(\.\d+)*|dylib|dll|exe|gch|pch|class|jar|war|py[co]|whl|wasm|rlib|beam|hi|elc"
    r"|cm[iox]a?|tsbuildinfo)"
)
BINARY_SIGNATURES = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
EXTENSION_NAME_PATTERN = re.compile(r".+\.((cpython|pypy|graalpy)[\w-]+\.so|abi3t?\.so|pyd|node|bundle)")
NATIVE_SUFFIXES = frozenset({
    ".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".cu", ".pyx", ".pxd", ".pxi", ".rs", ".f", ".f90",
    ".zig",
})  # fmt: skip
CODE_SUFFIXES = NATIVE_SUFFIXES | {
    ".py", ".pyi", ".js", ".mjs", ".cjs", ".ts", ".css", ".go", ".java", ".rb", ".php", ".inc", ".mo", "",
}  # fmt: skip
VERSION_NAME_PATTERN = re.compile(r"_*version(_[a-z]+)?_*(\.\w+)?", re.I)
TEMPLATE_SUFFIXES = (".example", ".sample", ".template", ".dist")
# Code generators append these to the name of their input.
GENERATED_STEM_SUFFIX = re.compile(r"(_pb2?(_grpc)?|_grpc(_pb)?|_gen|_generated|_string|_wrap)$")


class BuildProductFinder:
    """Classifies the ignored files of a result that changes `changed_paths` and deletes `deleted_paths`.

    All paths are relative to the repository root. Nothing in `kept_paths` is a product.
    `source_directories` is the result of `select_source_directories`.
    """

    def __init__(
        self,
        source_directories: Collection[str],
        kept_paths: Collection[str],
        changed_paths: Collection[str] = (),
        deleted_paths: Collection[str] = (),
    ) -> None:
        self._source_directories = set(source_directories)
        self._kept_paths = kept_paths
        self._changed_suffixes: dict[str, set[str]] = {}  # by stem
        self._deleted_stems = {_get_stem(path) for path in deleted_paths if not _is_template(path)}
        self._has_native_change = False
        for path in map(PurePosixPath, changed_paths):
            if not _is_template(path.name):
                self._changed_suffixes.setdefault(_get_stem(path.name), set()).add(path.suffix)
            if path.suffix.lower() in NATIVE_SUFFIXES and FIXTURE_DIRECTORIES.isdisjoint(path.parts):
                self._has_native_change = True

    def find_products(self, root: Path) -> list[str]:
        """Return the products among the ignored files in `root`, and the directories that have only those."""
        products: list[str] = []
        if root.is_dir():
            self._collect_products(root, "", products, is_output=False, is_configured=False)
        return products

    def find_output_directory(self, path: str) -> str | None:
        """Return the outermost output directory above `path`."""
        directories = map(str, reversed(PurePosixPath(path).parents[:-1]))
        return next(filter(self._is_output_directory, directories), None)

    def _collect_products(
        self, root: Path, prefix: str, products: list[str], *, is_output: bool, is_configured: bool
    ) -> bool:
        """Append the products below `prefix` to `products`, and return whether it has nothing else."""
        with os.scandir(root / prefix) as iterator:
            entries = list(iterator)
        product_count = 0
        for entry in entries:
            path = prefix + entry.name
            if path in self._kept_paths:
                is_product = False
            elif not entry.is_dir(follow_symlinks=False):
                is_product = self._is_product(entry, is_output, is_configured)
            elif _contains_dependencies(entry):
                is_product = False
            elif _has_marker(entry, (".fingerprint",)):  # Cargo validates all but the programs at this level
                products += (f"{path}/{file.name}" for file in Path(entry).iterdir() if file.is_file())
                is_product = False
            elif is_configured or _has_marker(entry, CONFIGURED_DIRECTORY_MARKERS):
                self._collect_products(root, f"{path}/", products, is_output=False, is_configured=True)
                is_product = False
            else:
                has_output = is_output or self._is_output_directory(path)
                is_product = self._collect_products(
                    root, f"{path}/", products, is_output=has_output, is_configured=False
                )
            if is_product:
                products.append(path)
                product_count += 1
        return is_output and product_count == len(entries)

    def _is_output_directory(self, path: str) -> bool:
        name = path.rpartition("/")[2]
        if OUTPUT_DIRECTORY_PATTERN.fullmatch(name):
            return True
        return bool(AMBIGUOUS_DIRECTORY_PATTERN.fullmatch(name)) and path not in self._source_directories

    def _is_product(self, entry: os.DirEntry[str], is_output: bool, is_configured: bool) -> bool:
        name, suffix, stem = entry.name, PurePosixPath(entry.name).suffix, _get_stem(entry.name)
        source_suffixes = self._changed_suffixes.get(stem, set()) - {suffix}
        if EXTENSION_NAME_PATTERN.fullmatch(name):
            return self._has_native_change or ".py" in source_suffixes  # Cython and mypyc compile modules
        if VERSION_NAME_PATTERN.fullmatch(name):
            return False
        if is_output or COMPILED_NAME_PATTERN.fullmatch(name) or _is_binary_program(entry):
            return not name.endswith("-wrapper.jar")
        if is_configured or not stem or name.startswith("Makefile"):
            return False
        return stem in self._deleted_stems or (suffix in CODE_SUFFIXES and bool(source_suffixes))


def mask_products(mask_directory: Path, products: list[str]) -> None:
    """Create an overlay layer whose whiteouts hide `products`."""
    for path in _select_outermost(products):
        (mask_directory / path).parent.mkdir(parents=True, exist_ok=True)
        os.mknod(mask_directory / path, stat.S_IFCHR, 0)


def delete_products(root: Path, products: list[str]) -> None:
    for path in (root / name for name in _select_outermost(products)):
        shutil.rmtree(path) if path.is_dir(follow_symlinks=False) else path.unlink()


def _select_outermost(paths: list[str]) -> list[str]:
    all_paths = set(paths)
    return [path for path in paths if path.rpartition("/")[0] not in all_paths]


def _get_stem(path: str) -> str:
    return GENERATED_STEM_SUFFIX.sub("", path.rpartition("/")[2].partition(".")[0])


def _is_template(path: str) -> bool:
    """Return whether `path` is a template that users copy to an ignored settings file."""
    return any(suffix in TEMPLATE_SUFFIXES for suffix in PurePosixPath(path).suffixes)


def _has_marker(directory: os.DirEntry[str], names: Collection[str]) -> bool:
    return any(os.path.lexists(f"{directory.path}/{name}") for name in names)


def _contains_dependencies(directory: os.DirEntry[str]) -> bool:
    is_named = directory.name in DEPENDENCY_DIRECTORIES or directory.name.endswith(
        (".egg-info", ".dist-info")
    )
    return is_named or _has_marker(directory, DEPENDENCY_MARKERS)


def _is_binary_program(file: os.DirEntry[str]) -> bool:
    if not (file.is_file(follow_symlinks=False) and os.access(file, os.R_OK | os.X_OK)):
        return False
    with Path(file).open("rb") as stream:
        return stream.read(4) in BINARY_SIGNATURES
