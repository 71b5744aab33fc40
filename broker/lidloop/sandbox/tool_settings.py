"""Copies the settings of the user's tools, such as registry URLs, to a private home without credentials."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from xml.etree import ElementTree

from lidloop.sandbox.secrets import CREDENTIAL_PATTERN

# Any other element of Maven's settings may contain a credential: servers, proxies and profile properties.
MAVEN_ELEMENTS = frozenset({"offline", "mirrors", "pluginGroups", "profiles", "activeProfiles"})


def copy_settings(home: Path, private_home: Path, environment: Mapping[str, str]) -> None:
    for name, remove_credentials in _SETTINGS_FILES.items():
        source = target = home / name
        directory, _, remainder = name.partition("/")
        if base := environment.get(_DIRECTORY_VARIABLES.get(directory, "")):
            source = Path(base, remainder)
            target = source if source.is_relative_to(home) else target
        if source.is_file() and os.access(source, os.R_OK):
            for path in {target, home / name}:
                private_file = private_home / os.path.normpath(path.relative_to(home))
                if private_file.is_relative_to(private_home) and ".." not in private_file.parts:
                    private_file.parent.mkdir(parents=True, exist_ok=True)
                    private_file.write_bytes(remove_credentials(source.read_bytes()))


def _remove_credential_lines(content: bytes) -> bytes:
    return b"".join(line for line in content.splitlines(True) if not CREDENTIAL_PATTERN.search(line))


def _select_gradle_properties(content: bytes) -> bytes:
    """Keep Gradle's own properties. Plugins store credentials under arbitrary names."""
    return _remove_credential_lines(b"".join(re.findall(rb"(?m)^org\.gradle\.(?!project).*\n?", content)))


def _select_maven_settings(content: bytes) -> bytes:
    try:
        settings = ElementTree.fromstring(content)
    except ElementTree.ParseError:
        return b"<settings/>"
    for element in settings.iter():
        element.tag, element.attrib = element.tag.rpartition("}")[2], {}
        if element.text:
            element.text = re.sub(r"://[^/\s]+@", "://", element.text)
    settings[:] = [element for element in settings if element.tag in MAVEN_ELEMENTS]
    for profile in settings.iter("profile"):
        profile[:] = [element for element in profile if element.tag != "properties"]
    text: bytes = ElementTree.tostring(settings)
    return text


_DIRECTORY_VARIABLES = {".config": "XDG_CONFIG_HOME", ".cargo": "CARGO_HOME", ".gradle": "GRADLE_USER_HOME"}
_LINE_FORMAT_FILES = (
    ".npmrc", ".yarnrc", ".yarnrc.yml", ".config/pnpm/rc", ".config/pip/pip.conf", ".pip/pip.conf",
    ".config/uv/uv.toml", ".config/uv/.python-version", ".config/pypoetry/config.toml", ".cargo/config.toml",
    ".cargo/config", ".config/go/env", ".config/ccache/ccache.conf", ".m2/toolchains.xml", ".tool-versions",
    ".python-version", ".nvmrc",
)  # fmt: skip
# The filter of each file, by path relative to the home directory.
_SETTINGS_FILES: dict[str, Callable[[bytes], bytes]] = {
    **dict.fromkeys(_LINE_FORMAT_FILES, _remove_credential_lines),
    ".gradle/gradle.properties": _select_gradle_properties,
    ".m2/settings.xml": _select_maven_settings,
}
