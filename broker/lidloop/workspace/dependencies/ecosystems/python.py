"""pip, uv and Poetry, and the runners that call them, such as tox, nox and pre-commit."""

import re
import shlex
from typing import override

from lidloop.workspace.dependencies.ecosystems import python_manifests as manifests
from lidloop.workspace.dependencies.ecosystems.base import (
    PROBE_PACKAGE,
    Ecosystem,
    Files,
    MirrorSettings,
    get_list,
    get_table,
    list_operands,
    parse_toml,
    select_members,
)

MAX_SEPARATE_DOWNLOADS = 20
TIMEOUT_SECONDS = "600"  # the mirror answers only when it has the whole file
# A virtual environment that uv created has no pip. In a download script, `project` is the project directory.
FUNCTIONS = """\
python=$(command -v "$project/.venv/bin/python" "$project/venv/bin/python" python python3 | head -n 1)
download() {
  if "$python" -I -c 'import pip' 2>/dev/null || ! command -v uv >/dev/null; then
    pip=("$python" -I -m pip)
    "${pip[@]}" -V >/dev/null 2>&1 || pip=(pip3 --python "$python")
    "${pip[@]}" download -q --no-cache-dir --only-binary :all: -d "$(mktemp -d)" "$@"
  else
    uv pip install -q --no-cache --no-build --python "$python" --target "$(mktemp -d)" "$@"
  fi
}
"""
PIP_INSTALL_SCRIPT = """\
venv=.venv; [ -d .venv ] || [ ! -d venv ] || venv=venv
if [ ! -d $venv ]; then
  base=$(command -v python python3 | head -n 1)
  "$base" -m venv --without-pip .venv || exit
  "$base" -c 'import sys; print(*sys.path, sep="\\n")' | grep -e -packages > .venv/base.pth
  mv .venv/base.pth .venv/lib/*/site-packages/
fi
if $venv/bin/python -c 'import pip' 2>/dev/null; then $venv/bin/python -m pip install {0}
else uv pip install --python $venv {0}; fi"""


class PythonEcosystem(Ecosystem):
    """Packages of a Python package index."""

    name = "python"
    manifest_names = ("pyproject.toml", "setup.py", "setup.cfg", "*requirements*.txt", "requirements/*.txt")
    lock_names = manifests.LOCK_NAMES
    settings_patterns = ("uv.toml", "poetry.toml", ".python-version")
    installs_ahead = True
    package_pattern = re.compile(r"[A-Za-z0-9][\w.\[\],<>=!~*+;'\"() -]*", re.ASCII)

    @override
    def select_files(self, files: Files) -> Files:
        workspace = get_table(parse_toml(files.get("pyproject.toml")), "tool", "uv", "workspace")
        selected = select_members(files, get_list(workspace, "members"), "pyproject.toml")
        return selected | {
            path: files[path] for path in files if re.fullmatch(r"requirements/[^/]*\.txt", path)
        }

    @override
    def parse_command(self, words: list[str]) -> list[str]:
        is_module = words[1:2] == ["-m"]
        operands = list_operands(words[2:] if is_module else words, r"pip[\d.]*|uv|poetry", "add|install")
        return self._filter_requirements([re.sub(r"@(latest|[\^~].*)$", "", word) for word in operands])

    @override
    def list_registry_urls(self, files: Files) -> list[str]:
        tools = get_table(parse_toml(files.get("pyproject.toml")), "tool")
        indexes = [
            *get_list(get_table(tools, "uv"), "index"),
            *get_list(get_table(tools, "poetry"), "source"),
        ]
        urls = [str(get_table(index).get("url")) for index in indexes]
        for package in manifests.read_locked_packages(files):
            if registry := get_table(package, "source").get("registry"):
                archives = (
                    str(get_table(archive).get("url"))
                    for archive in [package.get("sdist"), *get_list(package, "wheels")]
                )
                urls += [
                    str(registry),
                    *("/".join(url.split("/")[:3]) + "/" + PROBE_PACKAGE + ".whl" for url in archives),
                ]
        for path, content in files.items():
            if path.endswith(".txt"):
                urls += re.findall(
                    r"(?m)^(?:-i|--(?:extra-)?index-url)[ =]+(\S+)", content.decode(errors="replace")
                )
        return list(dict.fromkeys(urls))

    @override
    def is_index_url(self, registry_url: str, url: str) -> bool:
        index_url = registry_url.rstrip("/").removesuffix(f"/{PROBE_PACKAGE}")
        return bool(re.fullmatch(rf"{re.escape(index_url)}/\w[\w.-]*/", url))

    @override
    def refuses_source_archives(self, files: Files) -> bool:
        return _uses_poetry(files)  # `poetry lock` has no option against building one for its metadata

    @override
    def list_removed_packages(self, old: Files, new: Files) -> list[str]:
        def list_names(files: Files) -> set[str]:
            texts = [
                *manifests.read_pins(files),
                *set[str]().union(*manifests.read_requirements(files).values()),
            ]
            return set(map(manifests.get_package_name, texts))

        return sorted(list_names(old) - list_names(new))

    @override
    def build_variables(self, files: Files, settings: MirrorSettings) -> dict[str, str]:
        variables = {
            "PIP_CERT": settings.bundle_path,
            "SSL_CERT_FILE": settings.bundle_path,
            "PIP_PROXY": f"http://127.0.0.1:{settings.proxy_port}",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_TIMEOUT": TIMEOUT_SECONDS,
            "UV_HTTP_TIMEOUT": TIMEOUT_SECONDS,
        }
        # Requests reads this variable too, so it is set only where a package manager depends on it.
        if _uses_poetry(files) or {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"} & settings.environment.keys():
            variables |= {
                "REQUESTS_CA_BUNDLE": settings.bundle_path,
                "POETRY_REQUESTS_TIMEOUT": TIMEOUT_SECONDS,
            }
        return variables

    @override
    def build_probe_script(self, files: Files) -> str:
        script = f"{FUNCTIONS}PIP_RETRIES=0 UV_HTTP_RETRIES=0 download {PROBE_PACKAGE} >&2\n"
        script += (
            f'uv pip install --no-cache --dry-run --python "$python" --target probe {PROBE_PACKAGE} >&2\n'
        )
        return script + (f"poetry add --lock --no-plugins {PROBE_PACKAGE} >&2" if _uses_poetry(files) else "")

    @override
    def sanitize_files(self, files: Files) -> Files:
        return {
            path: content if path in self.lock_names else manifests.sanitize_pyproject(content)
            for path, content in files.items()
            if path in self.lock_names or path.endswith("pyproject.toml")
        }

    @override
    def build_download_script(self, old: Files, new: Files, packages: list[str]) -> str:
        added = _list_added_requirements(old, new)
        packages = self._filter_requirements(packages)
        lines = [FUNCTIONS, "status=0"]
        if "uv.lock" in new:
            options = "-q --no-build"
            lines.append('[ ! -d "$project/.venv" ] || export UV_PYTHON=$python')
            lines.append(f"uv add {options} --no-sync {shlex.join(packages)}" if packages else "")
            selection = shlex.join(filter(None, added))
            lines.append(f"uv sync {options} --no-install-workspace --no-install-local {selection}")
        elif _uses_poetry(new):
            options = "-q --no-plugins --no-interaction"
            lines += ['export VIRTUAL_ENV=$(mktemp -d); "$python" -I -m venv --without-pip "$VIRTUAL_ENV"']
            lines += [
                f"poetry lock {options}",
                f"poetry add {options} --lock {shlex.join(packages)}" if packages else "",
            ]
        requirements = self._filter_requirements([*packages, *sorted(set[str]().union(*added.values()))])
        if requirements:
            separate = shlex.join(requirements[:MAX_SEPARATE_DOWNLOADS])
            lines.append(
                f"download {shlex.join(requirements)} 2>/dev/null || "
                f'for name in {separate}; do download "$name" || status=1; done'
            )
        if pins := self._filter_requirements(_list_changed_pins(old, new)):
            lines.append(f"download --no-deps {shlex.join(pins)}")
        if build_requirements := self._filter_requirements(manifests.read_build_requirements(new)):
            lines.append(f"download {shlex.join(build_requirements)}")
        return "\n".join([*lines, "exit $status"])

    @override
    def build_install_command(self, old: Files, new: Files) -> str | None:
        added, pins = _list_added_requirements(old, new), _list_changed_pins(old, new)
        if _uses_poetry(new):
            if not added and not pins and _get_poetry_dependencies(old) == _get_poetry_dependencies(new):
                return None
            options = (
                option.replace("--extra=", "--extras=") for option in added if option.startswith("--extra")
            )
            lock = "{ poetry check -q --lock || poetry lock; } && " if "poetry.lock" in new else ""
            return f"{lock}poetry install --no-interaction {shlex.join(options)}".rstrip()
        if "uv.lock" in new and (added or pins):
            # A package of a group that the user installed, but that is not a default, follows the lock too.
            upgrades = [
                f"{{ ! uv pip show -q {shlex.quote(manifests.get_package_name(pin))} 2>/dev/null || "
                f"uv pip install -q --no-deps {shlex.quote(pin)}; }}"
                for pin in pins
            ]
            return " && ".join([f"uv sync --inexact {shlex.join(filter(None, added))}".rstrip(), *upgrades])
        requirements = sorted(set[str]().union(*added.values()))
        return PIP_INSTALL_SCRIPT.format(shlex.join(requirements)) if requirements else None

    @override
    def get_user_command(self, files: Files) -> str:
        if _uses_poetry(files) or "uv.lock" in files:
            return "poetry install" if _uses_poetry(files) else "uv sync"
        options = [f"-r {shlex.quote(path)}" for path in sorted(files) if path.endswith(".txt")]
        return f"pip install {' '.join(options) or '-e .'}"

    @override
    def parse_url_path(self, path: str) -> str | None:
        archive = r"/(\w[\w.-]*?)-(\d[\w.!+]*?)(?:-[\w.-]+\.whl|\.tar\.gz|\.zip)(?:\.metadata)?$"
        if match := re.search(archive, path) or re.search(r"/pypi/(\w[\w.-]*)/(\d[\w.!+]*)/json$", path):
            return f"{match[1]}=={match[2]}"
        return match[1] if (match := re.search(r"/(\w[\w.-]*)/(?:json)?$", path)) else None

    def _filter_requirements(self, texts: list[str]) -> list[str]:
        return list(filter(manifests.is_from_registry, self.filter_packages(texts)))


def _uses_poetry(files: Files) -> bool:
    return "uv.lock" not in files and ("poetry.lock" in files or any(_get_poetry_dependencies(files)))


def _get_poetry_dependencies(files: Files) -> list[object]:
    poetry = get_table(parse_toml(files.get("pyproject.toml")), "tool", "poetry")
    return [poetry.get(key) for key in ("dependencies", "dev-dependencies", "group")]


def _list_added_requirements(old: Files, new: Files) -> manifests.Requirements:
    previous = manifests.read_requirements(old)
    added = {
        option: texts - previous.get(option, set())
        for option, texts in manifests.read_requirements(new).items()
    }
    return {option: texts for option, texts in sorted(added.items()) if texts}


def _list_changed_pins(old: Files, new: Files) -> list[str]:
    """Return the new pins, except of a package that is locked at several versions for different platforms."""
    pins = manifests.read_pins(new)
    names = list(map(manifests.get_package_name, pins))
    return sorted(
        pin for pin in pins - manifests.read_pins(old) if names.count(manifests.get_package_name(pin)) == 1
    )
