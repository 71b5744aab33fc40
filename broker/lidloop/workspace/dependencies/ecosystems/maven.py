"""Maven."""

import re
import shlex
from typing import override

from lidloop.workspace.dependencies.ecosystems.base import PROBE_PACKAGE, Ecosystem, Files, MirrorSettings

COORDINATE = r"\w[\w.-]*"
COORDINATE_FIELDS = ("groupId", "artifactId", "version")
POM = (
    "<project><modelVersion>4.0.0</modelVersion><groupId>lidloop</groupId><artifactId>download</artifactId>"
    "<version>0</version>{}</project>"
)


class MavenEcosystem(Ecosystem):
    """A POM can load plugins and extensions, so downloads use a generated one that has only coordinates."""

    name = "maven"
    manifest_names = ("pom.xml",)
    package_pattern = re.compile(rf"{COORDINATE}:{COORDINATE}:{COORDINATE}", re.ASCII)

    @override
    def list_registry_urls(self, files: Files) -> list[str]:
        text = re.sub(r"(?s)<distributionManagement>.*?</distributionManagement>", "", _join_files(files))
        return re.findall(r"(?s)<(?:pluginR|r)epository>(?:(?!epository>).)*?<url>\s*([^<\s]+)", text)

    @override
    def build_variables(self, files: Files, settings: MirrorSettings) -> dict[str, str]:
        options = [
            *(
                f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={settings.proxy_port}"
                for scheme in ("http", "https")
            ),
            f"-Djavax.net.ssl.trustStore={settings.java_trust_store_path}",
            "-Daether.connector.http.useSystemProperties=true",
            "-Daether.transport.apache.useSystemProperties=true",
        ]
        return {"MAVEN_OPTS": " ".join([settings.environment.get("MAVEN_OPTS", ""), *options]).strip()}

    @override
    def build_probe_script(self, files: Files) -> str:
        parent = _format_coordinates("parent", f"lidloop:{PROBE_PACKAGE}:0")
        return f"echo {shlex.quote(POM.format(parent))} > pom.xml; mvn -B -q validate >&2"

    @override
    def sanitize_files(self, files: Files) -> Files:
        return {}

    @override
    def build_download_script(self, old: Files, new: Files, packages: list[str]) -> str:
        coordinates = self.filter_packages(
            [*packages, *sorted(_list_coordinates(new) - _list_coordinates(old))]
        )
        dependencies = "".join(_format_coordinates("dependency", entry) for entry in coordinates)
        pom = POM.format(f"<dependencies>{dependencies}</dependencies>")
        # Maven resolves the dependencies for the compiler, which has no source to compile.
        return f"echo {shlex.quote(pom)} > pom.xml; mvn -B -q compiler:compile" if coordinates else ""

    @override
    def build_install_command(self, old: Files, new: Files) -> str | None:
        return "" if _list_coordinates(new) - _list_coordinates(old) else None

    @override
    def get_user_command(self, files: Files) -> str:
        return "mvn test-compile"

    @override
    def parse_url_path(self, path: str) -> str | None:
        # A path does not show where the group starts, so each file is downloaded by itself.
        is_artifact = re.search(
            r"/([\w.-]+)/([\w.-]+)/\1-[\w.-]+\.(pom|jar)(\.sha1|\.md5)?$|/maven-metadata\.xml(\.\w+)?$", path
        )
        return "" if is_artifact else None


def _join_files(files: Files) -> str:
    return re.sub(r"(?s)<!--.*?-->", "", b"\n".join(files.values()).decode(errors="replace"))


def _list_coordinates(files: Files) -> set[str]:
    """Return "group:artifact:version" for each dependency, with the properties of `files` substituted."""
    text = _join_files(files)
    properties = dict(re.findall(r"<([\w.-]+)>\s*([^<>\s$]+)\s*</\1>", text))
    coordinates = set()
    for block in re.findall(r"(?s)<dependency>(.*?)(?:<exclusions>|</dependency>)", text):
        fields = dict(re.findall(r"<(groupId|artifactId|version)>\s*([^<\s]+)", block))
        entry = ":".join(fields.get(name, "") for name in COORDINATE_FIELDS)
        coordinates.add(re.sub(r"\$\{([\w.-]+)\}", lambda match: properties.get(match[1], ""), entry))
    return coordinates


def _format_coordinates(element: str, coordinates: str) -> str:
    fields = zip(COORDINATE_FIELDS, coordinates.split(":"), strict=True)
    return f"<{element}>{''.join(f'<{name}>{value}</{name}>' for name, value in fields)}</{element}>"
