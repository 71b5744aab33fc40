"""The charge for one request is never below the mock API's bill."""

import asyncio
import time
from contextlib import suppress

import pytest

from lidloop.ledger.ledger import BillingContext
from lidloop.ledger.metering import MeteredRequest
from lidloop.model.anthropic_client import AnthropicClient
from lidloop.model.connection import ConnectionSettings
from lidloop.model.errors import TransientModelError
from lidloop.model.prices import Usage, find_model
from lidloop.model.request import ModelRequest, RequestPurpose
from tests.mock_api.billing import USAGE_REPORTS, add_metering
from tests.mock_api.script import MockOutage, MockResponse, emit_text
from tests.mock_api.server import MockApiServer
from tests.model.test_anthropic_client import build_prompt
from tests.support.isolation import API_KEY

TEXT = emit_text("A response of some length. " * 10)


async def measure_request(script):
    """Return the charge for a request, whether it is an estimate, and the server's bill."""
    with MockApiServer(script) as server:
        client = AnthropicClient(ConnectionSettings(server.url, API_KEY))
        request = ModelRequest(build_prompt("Hello " * 2000), 64_000, "goal/solo", 0, RequestPurpose.STEP)
        metered = MeteredRequest(client, request, BillingContext("solo", find_model("sonnet")))
        with suppress(TransientModelError):
            await metered.send_request()
        client.close_idle_connections()
        await asyncio.sleep(0)
        return *metered.get_charge(), server.usage


@pytest.mark.parametrize("report", USAGE_REPORTS)
async def test_report_is_used_if_it_is_complete_and_is_otherwise_replaced_by_a_bound(report):
    charge, is_estimate, bill = await measure_request(add_metering(TEXT, report=report))
    assert is_estimate == (report not in ("exact", "late"))
    assert bill.prompt <= charge.prompt_tokens <= bill.prompt * 1.02
    assert charge.output_tokens >= bill.output
    assert is_estimate or charge.budget_tokens == bill.tokens


@pytest.mark.parametrize("options", [{"stream_fault": "cut"}, {"report": "zero"}])
async def test_100_seconds_of_hidden_thinking_are_charged(options, monkeypatch):
    def think(_):
        get_time = time.time
        monkeypatch.setattr(time, "time", lambda: get_time() + 100)
        return add_metering(TEXT, hidden_tokens=30_000, events_before_fault=1, **options)

    charge, _, bill = await measure_request(think)
    assert charge.output_tokens >= bill.output >= 30_000


async def test_request_that_gets_no_response_is_charged_its_prompt():
    charge, is_estimate, _ = await measure_request(MockOutage("cut"))
    assert (charge.prompt_tokens > 12_000, is_estimate) == (True, True)


async def test_us_only_inference_costs_a_tenth_more():
    costs = [
        find_model("sonnet").calculate_cost((await measure_request(add_metering(TEXT, inference_geo=geo)))[0])
        for geo in ("global", "us")
    ]
    assert costs[1] == pytest.approx(costs[0] * 1.1)


async def test_refusal_before_any_output_is_free():
    charge, _, _ = await measure_request(MockResponse(stop="refusal"))
    assert charge == Usage()
