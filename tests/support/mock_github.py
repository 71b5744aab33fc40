"""A loopback mock of GitHub's API, which the real `gh` reaches as its HTTP proxy."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest

from tests.support.projects import run_git

HOST = "github.localhost"  # the one host for which gh uses plain HTTP
REPOSITORY_URL = f"http://{HOST}/owner/project"
TOKEN = "made-up-github-token"

requires_gh = pytest.mark.skipif(not shutil.which("gh"), reason="needs the GitHub CLI")


class GitHubRequest(NamedTuple):
    """`operation` is the name of a GraphQL query or mutation, or else "METHOD /path"."""

    operation: str
    variables: dict
    authorization: str


class MockGitHub:
    """`handlers` maps each operation to a function from its variables to the JSON response."""

    def __init__(self, config_directory: Path) -> None:
        self.requests: list[GitHubRequest] = []
        self.handlers = {"IssueByNumber": self._get_issue, "CommentsForIssue": self._get_comments}
        self._issues = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _create_handler(self))
        proxy = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {
            "GH_HOST": HOST,
            "GH_TOKEN": TOKEN,
            "GH_CONFIG_DIR": str(config_directory),
            "GH_TELEMETRY": "0",
            **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], proxy),
            **dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1"),
        }

    def __enter__(self) -> MockGitHub:
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_) -> None:
        self._server.shutdown()
        self._server.server_close()

    def add_remote(self, project_directory: Path) -> None:
        run_git(project_directory, "remote", "add", "origin", f"{REPOSITORY_URL}.git")

    def add_issue(self, number: int, title: str, body: str, comments=(), **fields) -> None:
        """Each of `comments` is a GraphQL node. `fields` replace those of the issue's node."""
        self._issues[number] = {
            "__typename": "Issue",
            "id": f"issue-{number}",
            "number": number,
            "title": title,
            "body": body,
            "state": "OPEN",
            "url": f"{REPOSITORY_URL}/issues/{number}",
            "author": {"id": "user-1", "login": "reporter"},
            "comments": {"nodes": list(comments), "pageInfo": {"hasNextPage": False}},
        } | fields

    def respond(self, request: GitHubRequest) -> tuple[int, object]:
        self.requests.append(request)
        if request.operation not in self.handlers:
            return 404, {"message": f"The mock has no handler for {request.operation}"}
        return 200, self.handlers[request.operation](request.variables)

    def _get_comments(self, variables: dict) -> dict:
        """Answer older versions of gh, which request an issue's comments separately."""
        [issue] = [issue for issue in self._issues.values() if issue["id"] == variables["id"]]
        return {"data": {"node": {"comments": issue["comments"]}}}

    def _get_issue(self, variables: dict) -> dict:
        issue = self._issues.get(variables["number"])
        response = {"data": {"repository": {"hasIssuesEnabled": True, "issue": issue}}}
        message = f"Could not resolve to an issue or pull request with the number of {variables['number']}."
        error = {"type": "NOT_FOUND", "path": ["repository", "issue"], "message": message}
        return response if issue else response | {"errors": [error]}


def _create_handler(github: MockGitHub) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def send_json_response(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            if match := re.match(r"\s*(?:query|mutation) (\w+)", body.get("query", "")):
                operation, variables = match[1], body.get("variables", {})
            else:
                operation, variables = f"{self.command} {urlsplit(self.path).path}", body
            status, response = github.respond(
                GitHubRequest(operation, variables, self.headers["Authorization"])
            )
            data = json.dumps(response).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST = do_PATCH = send_json_response

        def log_message(self, *arguments):
            pass

    return Handler
