"""Contract drafts: one request, with a cost limit, that proposes constraints, checks and criteria."""

import os
import tempfile
from pathlib import Path

import msgspec

from lidloop.contract.config import Config
from lidloop.contract.goalfile import build_contract
from lidloop.contract.rules import add_user_rules
from lidloop.contract.types import deny_all
from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal.records import get_model_info
from lidloop.host import api_keys, paths
from lidloop.ledger.daily import DailyLedger, DailyLimitError
from lidloop.ledger.ledger import BillingContext
from lidloop.ledger.metering import MeteredRequest
from lidloop.model.errors import ModelError
from lidloop.model.prices import ModelInfo
from lidloop.model.request import ModelRequest, RequestBuffer, RequestEncoder, RequestPrefix, RequestPurpose
from lidloop.model.response import ModelResponse
from lidloop.orchestration.manager import GoalManager
from lidloop.protocol.control import MAX_DRAFT_COST, ContractDraft, DraftContract
from lidloop.protocol.spend import DAILY_LIMIT_REMEDY
from lidloop.sandbox.environment import filter_storable_variables
from lidloop.sandbox.probe import check_sandbox
from lidloop.session import markup
from lidloop.tools.arguments import decode_json_arguments
from lidloop.tools.base import ToolParams, build_tool_definition
from lidloop.workspace.project import Project
from lidloop_resources import render_prompt

MAX_OUTPUT_TOKENS = 4000
MIN_OUTPUT_TOKENS = 1000
MAX_OVERVIEW_CHARACTERS = 20_000
OVERVIEW_TIMEOUT_SECONDS = 30
OVERVIEW_COMMAND = (
    "git ls-files | head -n 200; head -c 3000 2>/dev/null "
    "README* CLAUDE.md AGENTS.md pyproject.toml package.json Makefile Cargo.toml go.mod"
)
_RETRY_REMEDY = "Try again, or fill in the fields yourself."


class DraftParams(ToolParams):
    """The parameters of the Draft tool, through which the model returns its draft."""

    constraints: list[str]
    checks: list[str]
    criteria: list[str]


async def draft_contract(request: DraftContract, manager: GoalManager) -> ContractDraft:
    """Request a draft with the server and key that a goal launched from the same environment would use."""
    config = manager.config_file.load()
    url = api_keys.get_server_url(config, request.environment)
    settings = await manager.credentials.resolve_shell_connection(url, request.environment)
    daily_ledger = manager.daily_limit.ledger
    async with manager.model_clients.open_client(settings) as client:
        model = get_model_info(config.team.model or "sonnet", url, config.model.price)
        overview = await _read_project_overview(request, config)
        model_request = _build_request(client.encoder, model, request.outcome, overview)
        max_cost = _calculate_max_cost(model, model_request)
        spend_id = await _reserve_cost(daily_ledger, request.project_directory, max_cost)
        metered = MeteredRequest(client, model_request, BillingContext("draft", model))
        try:
            draft = _parse_draft(await metered.send_request())
        except ModelError as error:
            raise LidloopError(
                f"The draft request failed: {error}.",
                code=ErrorCode.MODEL_REQUEST_FAILED,
                remedy=_RETRY_REMEDY,
            ) from None
        finally:
            cost = model.calculate_cost(metered.get_charge()[0])
            daily_ledger.settle_reservation(spend_id, cost)
    return ContractDraft(draft.constraints, draft.checks, draft.criteria, cost)


async def _reserve_cost(daily_ledger: DailyLedger, project_directory: str, max_cost: float) -> int:
    daily_ledger.refresh_status()
    try:
        while max_cost and daily_ledger.get_remaining_cost(max_cost) < max_cost:
            await daily_ledger.wait_for_settlement()
    except DailyLimitError as error:
        raise LidloopError(str(error), code=ErrorCode.LIMIT_EXCEEDED, remedy=DAILY_LIMIT_REMEDY) from None
    return daily_ledger.reserve_cost(os.path.realpath(project_directory), max_cost)


def _calculate_max_cost(model: ModelInfo, request: ModelRequest) -> float:
    billing = BillingContext("draft", model)
    return model.calculate_cost(
        billing.get_worst_case_usage(request.prompt.max_token_count, request.max_output_tokens)
    )


def _build_request(encoder: RequestEncoder, model: ModelInfo, outcome: str, overview: str) -> ModelRequest:
    """Return a request that costs at most `MAX_DRAFT_COST`. Reduce its output first, and then `overview`."""
    prefix = RequestPrefix(
        model.id, render_prompt("system.draft"), [build_tool_definition("Draft", DraftParams)]
    )
    buffer = RequestBuffer(encoder, prefix, use_cache=False)
    outcome_text = markup.wrap_user_text(outcome, "outcome")
    while True:
        overview_text = markup.quote_text(overview, "the project", "files")
        prompt = buffer.build_standalone_prompt(f"{outcome_text}\n{overview_text}")
        for output_tokens in range(MAX_OUTPUT_TOKENS, MIN_OUTPUT_TOKENS - 1, -500):
            request = ModelRequest(prompt, output_tokens, "draft", 0, RequestPurpose.DRAFT)
            if _calculate_max_cost(model, request) <= MAX_DRAFT_COST:
                return request
        if not overview:
            raise LidloopError(
                f"A draft by {model.id} could cost more than the limit of ${MAX_DRAFT_COST:.2f}.",
                code=ErrorCode.LIMIT_EXCEEDED,
                remedy="Fill in the fields yourself.",
            )
        overview = overview[: len(overview) // 2]


def _parse_draft(response: ModelResponse) -> DraftParams:
    calls = response.content.get_tool_calls()
    try:
        schema = build_tool_definition("Draft", DraftParams)["input_schema"]
        return msgspec.convert(
            decode_json_arguments(calls[0].arguments, schema) if calls else None, DraftParams
        )
    except msgspec.ValidationError:
        raise LidloopError(
            "The model's response contains no valid draft.",
            code=ErrorCode.MODEL_REQUEST_FAILED,
            remedy=_RETRY_REMEDY,
        ) from None


async def _read_project_overview(request: DraftContract, config: Config) -> str:
    """List and read the main files in a session's sandbox, which excludes secrets and denied files."""
    goal_table = {
        "outcome": request.outcome,
        "done": {"criteria": ["none"]},
        "permissions": {"sandbox": True, "secrets": []},
    }
    contract, _ = add_user_rules(build_contract(goal_table, Path(request.project_directory), config))
    await check_sandbox()
    project = Project(
        Path(tempfile.mkdtemp(prefix="draft-", dir=paths.get_data_directory())),
        contract,
        filter_storable_variables(contract, request.environment),
    )
    try:
        await project.take_snapshot(request.environment)
        workspace = await project.open_workspace("draft", deny_all)
        result = await workspace.run_command(
            OVERVIEW_COMMAND, OVERVIEW_TIMEOUT_SECONDS, MAX_OVERVIEW_CHARACTERS
        )
        return result.output
    finally:
        await project.delete_all_data()
