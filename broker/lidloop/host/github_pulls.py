"""The pull requests of a GitHub repository, through the REST API of the user's `gh`."""

import tempfile
from typing import Self
from urllib.parse import urlencode, urlsplit

import msgspec
from msgspec import Struct

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host.github import GitHubCli

PAGE_SIZE = 100
MAX_PAGE_COUNT = 10


class _Repository(Struct):
    url: str


class GitRef(Struct):
    """One side of a pull request."""

    ref: str
    sha: str


class Pull(Struct):
    """A pull request."""

    number: int
    html_url: str
    title: str
    head: GitRef
    base: GitRef
    body: str | None = None


class Account(Struct):
    """A GitHub user or app."""

    login: str


class Comment(Struct):
    """A review, a comment on a pull request, or a comment on lines of its diff."""

    id: int
    user: Account | None = None  # None for a deleted account
    body: str | None = None
    author_association: str = "NONE"
    state: str = ""  # of a review
    path: str = ""
    line: int | None = None
    diff_hunk: str = ""


class CheckOutput(Struct):
    """What a check reports besides its log."""

    title: str | None = None
    summary: str | None = None


class CheckApp(Struct):
    """The service that ran a check."""

    slug: str = ""


class CheckRun(Struct):
    """One CI job. For GitHub Actions, `id` is also the id of the job."""

    id: int
    name: str
    conclusion: str | None = None
    output: CheckOutput | None = None
    app: CheckApp | None = None


class _CheckRunPage(Struct):
    check_runs: list[CheckRun]


class GitHubRepository:
    """The repository at `url`, such as https://HOST/OWNER/NAME."""

    def __init__(self, cli: GitHubCli, url: str) -> None:
        parts = urlsplit(url)
        self.url = url
        self.owner, name = parts.path.strip("/").split("/")[:2]
        self._cli = cli
        self._host = parts.netloc
        self._path = f"repos/{self.owner}/{name}"

    @classmethod
    async def find(cls, cli: GitHubCli) -> Self | None:
        """Return the repository in which `gh` opens pull requests, or None if no remote is on GitHub."""
        try:
            return cls(cli, (await cli.read_json(_Repository, "repo", "view", "--json", "url")).url)
        except LidloopError as error:
            if "known GitHub host" in error.message or "GH_HOST" in error.message:
                return None
            raise

    async def find_open_pull(self, head: str) -> Pull | None:
        """Return the open pull request of `head`, which is OWNER:BRANCH."""
        return next(
            iter(await self._get(list[Pull], f"pulls?{urlencode({'head': head, 'state': 'open'})}")), None
        )

    async def get_pull(self, number: int) -> Pull:
        return await self._get(Pull, f"pulls/{number}")

    async def create_pull(self, **fields: str | bool) -> Pull:
        return await self._send("POST", "pulls", fields)

    async def update_pull(self, number: int, **fields: str) -> Pull:
        return await self._send("PATCH", f"pulls/{number}", fields)

    async def list_comments(self, path: str) -> list[Comment]:
        comments: list[Comment] = []
        for page in range(1, MAX_PAGE_COUNT + 1):
            comments += await self._get(list[Comment], f"{path}?per_page={PAGE_SIZE}&page={page}")
            if len(comments) < page * PAGE_SIZE:
                break
        return comments

    async def list_check_runs(self, commit: str) -> list[CheckRun]:
        return (
            await self._get(_CheckRunPage, f"commits/{commit}/check-runs?per_page={PAGE_SIZE}")
        ).check_runs

    async def read_job_log(self, job_id: int) -> str:
        result = await self._cli.run(*self._build_arguments(f"actions/jobs/{job_id}/logs"))
        return result.stdout.decode(errors="replace")

    async def _get[T](self, result_type: type[T], path: str) -> T:
        return await self._cli.read_json(result_type, *self._build_arguments(path))

    async def _send(self, method: str, path: str, fields: object) -> Pull:
        # From standard input, gh would send a chunked body, which some proxies refuse.
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(msgspec.json.encode(fields))
            arguments = [*self._build_arguments(path), "--method", method, "--input", file.name]
            result = await self._cli.run(*arguments, accepted_exit_codes=(0, 1))
        try:
            return msgspec.json.decode(result.stdout, type=Pull)
        except msgspec.DecodeError:
            detail = f"{result.stderr} {result.stdout.decode(errors='replace')[:1000]}"
            raise LidloopError(
                f"The branch was pushed, but GitHub refused the pull request: {detail.strip()}",
                code=ErrorCode.SUBPROCESS_FAILED,
                remedy="Fix that and try again.",
            ) from None

    def _build_arguments(self, path: str) -> list[str]:
        return ["api", f"{self._path}/{path}", "--hostname", self._host]
