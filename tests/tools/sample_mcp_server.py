"""An MCP server on the official SDK. It serves stdio, or HTTP if given a transport and a descriptor."""

import os
import signal
import socket
import subprocess
import sys
import threading

from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError
lazy import uvicorn

app = MCPServer("sample", log_level="ERROR")


@app.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@app.tool()
def get_variable(name: str) -> str:
    return os.environ.get(name, "unset")


@app.tool(name="text.of-size")
def generate_text(size: int) -> str:
    return "x" * size


@app.tool()
def get_image() -> Image:
    return Image(data=b"", format="png")


@app.tool()
def raise_error() -> str:
    raise ToolError("no such ticket")


@app.tool()
def crash() -> str:
    print("fatal error 17", file=sys.stderr, flush=True)
    os._exit(1)


@app.tool()
async def hang() -> str:
    """Block the event loop, and ignore SIGTERM."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Event().wait()
    return "unreachable"


@app.tool()
def spawn_child() -> str:
    """Return the ids of this process and of a new child. Neither exits by itself."""
    child = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
    return f"{os.getpid()} {child.pid}"


if __name__ == "__main__":
    if len(sys.argv) > 1:
        http_app = app.sse_app() if sys.argv[1] == "sse" else app.streamable_http_app()
        listener = socket.socket(fileno=int(sys.argv[2]))
        uvicorn.Server(uvicorn.Config(http_app, log_level="error")).run([listener])
    else:
        app.run()
