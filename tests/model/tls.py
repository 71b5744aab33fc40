"""A TLS endpoint with a self-signed certificate, in front of a mock API server."""

import asyncio
import ssl
import subprocess
from contextlib import asynccontextmanager, closing, suppress

_CREATE_CERTIFICATE = (
    "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    " -keyout key.pem -out cert.pem"
)


@asynccontextmanager
async def serve_tls(server, directory):
    """Yield an HTTPS URL for `server`. The certificate is written to `directory / "cert.pem"`."""

    async def copy_stream(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def relay_connection(reader, writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", server.port)
        await asyncio.gather(copy_stream(reader, server_writer), copy_stream(server_reader, writer))

    subprocess.run(_CREATE_CERTIFICATE.split(), cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "cert.pem", directory / "key.pem")
    with closing(await asyncio.start_server(relay_connection, "127.0.0.1", 0, ssl=context)) as listener:
        yield f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
