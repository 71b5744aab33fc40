"""A package registry on loopback. It is reachable only as an HTTPS host behind an authenticating proxy."""

import base64
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lidloop.workspace.mirror.certificates import CertificateAuthority

REGISTRY_URL = "https://registry.test"
ARCHIVE_URL = "https://archives.test"
PROXY_CREDENTIAL = "user:proxy-password"
WHEEL_TAGS = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def build_tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def build_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


class Registry:
    """`responses` has the content type and body for each URL. `requests` has each "METHOD URL" received."""

    def __init__(self):
        self.responses = {}
        self.requests = []
        self.environment = {}  # the variables of a shell that uses this registry
        self._npm_versions = {}

    def add_file(self, url, body, content_type="application/octet-stream"):
        self.responses[url] = (content_type, body.encode() if isinstance(body, str) else body)

    def publish_npm(self, name, version, **fields):
        manifest = {"name": name, "version": version, **fields}
        url = f"{REGISTRY_URL}/npm/{name}/-/{name}-{version}.tgz"
        archive = build_tar(
            {
                "package/package.json": json.dumps(manifest),
                "package/index.js": f"console.log('{name} {version}')",
            }
        )
        self.add_file(url, archive)
        versions = self._npm_versions.setdefault(name, {})
        versions[version] = manifest | {"dist": {"tarball": url, "shasum": hashlib.sha1(archive).hexdigest()}}
        times = dict.fromkeys(versions, "2020-01-01T00:00:00Z")
        document = {"name": name, "versions": versions, "dist-tags": {"latest": version}, "time": times}
        self.add_file(f"{REGISTRY_URL}/npm/{name}", json.dumps(document), "application/json")

    def publish_wheel(self, name, version, requires=()):
        metadata = [
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
            *(f"Requires-Dist: {entry}" for entry in requires),
        ]
        files = {
            f"{name}.py": f"print('{name} {version}')",
            f"{name}-{version}.dist-info/METADATA": "\n".join(metadata) + "\n",
            f"{name}-{version}.dist-info/WHEEL": WHEEL_TAGS,
        }
        record = f"{name}-{version}.dist-info/RECORD"
        files[record] = "".join(f"{path},,\n" for path in [*files, record])
        self.publish_python_archive(name, f"{name}-{version}-py3-none-any.whl", build_zip(files))

    def publish_python_archive(self, name, file_name, archive):
        url, index_url = f"{ARCHIVE_URL}/{file_name}", f"{REGISTRY_URL}/simple/{name}/"
        self.add_file(url, archive)
        link = f'<a href="{url}#sha256={hashlib.sha256(archive).hexdigest()}">{file_name}</a>\n'
        self.add_file(index_url, self.responses.get(index_url, ("", b""))[1] + link.encode(), "text/html")

    def publish_crate(self, name, version, build_script="fn main() {}"):
        files = {
            "Cargo.toml": f'[package]\nname = "{name}"\nversion = "{version}"\nedition = "2021"\n',
            "src/lib.rs": f'pub const NAME: &str = "{name} {version}";',
            "build.rs": build_script,
        }
        archive = build_tar({f"{name}-{version}/{path}": text for path, text in files.items()})
        entry = {
            "name": name,
            "vers": version,
            "deps": [],
            "features": {},
            "cksum": hashlib.sha256(archive).hexdigest(),
        }
        self.add_file(f"{REGISTRY_URL}/crates/config.json", json.dumps({"dl": f"{ARCHIVE_URL}/crates"}))
        self.add_file(f"{REGISTRY_URL}/crates/{name[:2]}/{name[2:4]}/{name}", json.dumps(entry))
        self.add_file(f"{ARCHIVE_URL}/crates/{name}/{version}/download", archive)

    def publish_go_module(self, module, version):
        url, manifest = f"{REGISTRY_URL}/go/{module}/@v", f"module {module}\n"
        files = {"go.mod": manifest, "name.go": f'package name\nconst Name = "{module} {version}"\n'}
        self.add_file(f"{url}/list", version)
        self.add_file(f"{url}/{version}.info", json.dumps({"Version": version}))
        self.add_file(f"{url}/{version}.mod", manifest)
        self.add_file(
            f"{url}/{version}.zip",
            build_zip({f"{module}@{version}/{path}": text for path, text in files.items()}),
        )


@contextmanager
def serve_registry(certificate_file):
    """Yield a `Registry`. The authority of its certificates is written to `certificate_file`."""
    registry, authority = Registry(), CertificateAuthority()
    certificate_file.write_bytes(authority.certificate_pem)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        host = None

        def do_CONNECT(self):
            if (
                self.headers["Proxy-Authorization"]
                != f"Basic {base64.b64encode(PROXY_CREDENTIAL.encode()).decode()}"
            ):
                self.send_error(407)
                return
            self.send_response(200)
            self.end_headers()
            self.host = self.path.removesuffix(":443")
            self.request = authority.get_server_context(self.host).wrap_socket(self.request, server_side=True)
            self.setup()
            self.close_connection = False

        def send_file(self):
            url = f"https://{self.host}{self.path}"
            registry.requests.append(f"{self.command} {url}")
            content_type, body = registry.responses.get(url, ("text/plain", b""))
            self.send_response(200 if url in registry.responses else 404)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_PUT = send_file

        def handle(self):
            with suppress(OSError), self.request:
                super().handle()
                self.request.close()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        registry.environment = {
            "HTTPS_PROXY": f"http://{PROXY_CREDENTIAL}@127.0.0.1:{server.server_port}",
            "SSL_CERT_FILE": str(certificate_file),
            "PIP_INDEX_URL": f"{REGISTRY_URL}/simple",
            "UV_DEFAULT_INDEX": f"{REGISTRY_URL}/simple",
            "npm_config_registry": f"{REGISTRY_URL}/npm/",
            "YARN_REGISTRY": f"{REGISTRY_URL}/npm/",
            "GOPROXY": f"{REGISTRY_URL}/go",
            "GOSUMDB": "off",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield registry
        finally:
            server.shutdown()
