"""The mock API server, through the real SDK."""

import json
import threading

import anthropic
import pytest

from tests.mock_api.schema import Usage
from tests.mock_api.script import (
    MockHttpError,
    MockOutage,
    MockResponse,
    block_until,
    call_tool,
    emit_text,
    emit_thinking,
    route_by_session,
    vary_by_attempt,
)
from tests.mock_api.server import MockApiServer

MODEL = "claude-sonnet-5-6"
HELLO_MESSAGES = [{"role": "user", "content": "Hello"}]
TOOL = {"name": "Bash", "input_schema": {"type": "object"}}
LONG_SYSTEM_PROMPT = "A long and steady system prompt. " * 100
CACHE_CONTROL = {"type": "ephemeral"}


@pytest.fixture
def server():
    with MockApiServer(emit_text("Hi there") + call_tool("Bash", command="ls"), key="right") as server:
        yield server


@pytest.fixture
def client(server):
    with anthropic.Anthropic(api_key="right", base_url=server.url, max_retries=0) as client:
        yield client


@pytest.fixture
def send_messages(client):
    def send_messages(messages=HELLO_MESSAGES, **settings):
        with client.messages.stream(
            **{"model": MODEL, "max_tokens": 500, **settings}, messages=messages
        ) as stream:
            return stream.get_final_message()

    return send_messages


def build_user_message(*blocks):
    return {"role": "user", "content": list(blocks)}


def build_assistant_message(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def build_text(text):
    return {"type": "text", "text": text}


def build_tool_use(id="a"):
    return {"type": "tool_use", "id": id, "name": "Bash", "input": {}}


def build_tool_result(id="a", content="ok", **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **fields}


def run_conversation(send_messages, turn_count, **settings):
    messages = list(HELLO_MESSAGES)
    for _ in range(turn_count):
        response = send_messages(messages, **settings)
        blocks = [block.model_dump(exclude_none=True) for block in response.content]
        messages += [
            build_assistant_message(*blocks),
            build_user_message(build_tool_result(response.content[-1].id)),
        ]
    return messages


def remove_thinking(messages, *indexes):
    return [
        build_assistant_message(*message["content"][1:]) if index in indexes else message
        for index, message in enumerate(messages)
    ]


def test_streamed_and_whole_responses_have_the_same_content(send_messages, client):
    for response in (
        send_messages(),
        client.messages.create(model=MODEL, max_tokens=500, messages=HELLO_MESSAGES),
    ):
        thinking, text, call = response.content
        assert thinking.signature
        assert (text.text, call.input, response.stop_reason) == ("Hi there", {"command": "ls"}, "tool_use")


def test_token_interval_streams_one_delta_per_token(server, client):
    server.script = emit_text("word " * 20).with_options(seconds_per_token=0.0001)
    with client.messages.stream(model=MODEL, max_tokens=500, messages=HELLO_MESSAGES) as stream:
        parts = list(stream.text_stream)
    assert len(parts) > 20
    assert "".join(parts) == "word " * 20
    assert server.usage == server.requests[0].usage


def test_script_receives_the_session_step_and_results(server, send_messages):
    server.script = route_by_session(
        {"t*": [call_tool("Bash", command="ls"), lambda request: emit_text(request.result.text)]}
    )
    response = send_messages(
        [
            *HELLO_MESSAGES,
            build_assistant_message(build_tool_use()),
            build_user_message(build_tool_result(content="a.py"), build_text("Mail")),
        ],
        system="Rules",
        extra_headers={"Lidloop-Session": "g/t1", "Lidloop-Step": "7"},
    )
    [request] = server.requests
    assert response.content[-1].text == "a.py"
    assert (request.goal, request.session, request.step, request.latest_user_text) == ("g", "t1", 7, "Mail")
    assert "Rules" in request
    assert [result.text for _, result in request.get_tool_calls("Bash")] == ["a.py"]


def test_blocked_script_does_not_block_other_requests(server, send_messages):
    arrived, release = threading.Event(), threading.Event()

    def respond_late(request):
        arrived.set()
        return block_until(release, emit_text("late"))(request)

    server.script = vary_by_attempt(respond_late, emit_text("quick"))
    request_thread = threading.Thread(target=send_messages)
    request_thread.start()
    arrived.wait()
    assert send_messages().content[-1].text == "quick"
    release.set()
    request_thread.join()


@pytest.mark.parametrize(
    ("messages", "expected_error"),
    [
        ([], "between 1 and"),
        ([build_user_message()], "non-empty"),
        ([build_user_message(build_text(" \n"))], "non-whitespace"),
        ([build_user_message(build_text("Hi") | {"colour": None})], "unknown field"),
        ([build_user_message(build_tool_result())], "unexpected `tool_use_id`"),
        (
            [
                *HELLO_MESSAGES,
                build_assistant_message(build_tool_use()),
                build_user_message(build_text("And?")),
            ],
            "without `tool_result`",
        ),
        (
            [
                *HELLO_MESSAGES,
                build_assistant_message(build_tool_use()),
                build_user_message(build_text("First"), build_tool_result()),
            ],
            "without `tool_result`",
        ),
        (
            [
                *HELLO_MESSAGES,
                build_assistant_message(build_tool_use(), build_tool_use("b")),
                build_user_message(build_tool_result()),
            ],
            "without `tool_result`",
        ),
        (
            [
                *HELLO_MESSAGES,
                build_assistant_message(build_tool_use()),
                build_user_message(build_tool_result(), build_tool_result()),
            ],
            "unexpected `tool_use_id`",
        ),
        (
            [
                *HELLO_MESSAGES,
                build_assistant_message(build_tool_use()),
                build_user_message(build_tool_result()),
                build_assistant_message(build_tool_use()),
                build_user_message(build_tool_result()),
            ],
            "unique",
        ),
        (
            [
                *HELLO_MESSAGES,
                build_assistant_message(build_tool_use()),
                build_user_message(build_tool_result(content="", is_error=True)),
            ],
            "is_error",
        ),
        ([*HELLO_MESSAGES, build_assistant_message(build_text("It is"))], "prefill"),
        (
            [
                *HELLO_MESSAGES,
                build_assistant_message({"type": "thinking", "thinking": "", "signature": ""}),
                *HELLO_MESSAGES,
            ],
            "final block",
        ),
        ([{"role": "system", "content": "Hi"}, *HELLO_MESSAGES], "system message"),
        ([build_user_message(*[build_text("Hi") | {"cache_control": CACHE_CONTROL}] * 5)], "maximum of 4"),
    ],
)
def test_malformed_conversation_gets_a_400(server, send_messages, messages, expected_error):
    with pytest.raises(anthropic.BadRequestError, match=expected_error):
        send_messages(messages)
    assert len(server.rejections) == 1
    assert server.usage == Usage()


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"temperature": 1}, "temperature"),
        ({"colour": "red"}, "unknown field"),
        ({"max_tokens": 200_000}, "max_tokens"),
        ({"tools": [TOOL, TOOL]}, "unique"),
        ({"tools": [TOOL | {"name": "a b"}]}, "valid name"),
        ({"tools": [TOOL | {"input_schema": {"type": "object", "anyOf": []}}]}, "anyOf"),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, "thinking.type"),
        ({"thinking": {"type": "disabled"}}, "thinking.type"),
        ({"thinking": {"type": "adaptive"}, "model": "claude-haiku-4-5"}, "thinking.type"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"output_config": {"effort": "huge"}}, "effort"),
        (
            {
                "system": [build_text(LONG_SYSTEM_PROMPT) | {"cache_control": CACHE_CONTROL}],
                "cache_control": CACHE_CONTROL | {"ttl": "1h"},
            },
            "1h",
        ),
    ],
)
def test_unsupported_setting_gets_a_400(send_messages, settings, expected_error):
    with pytest.raises(anthropic.BadRequestError, match=expected_error):
        send_messages(extra_body=settings)


def test_escaped_lone_surrogate_gets_a_400(client):
    body = json.dumps(
        {"model": MODEL, "max_tokens": 5, "messages": [build_user_message(build_text("\ud800"))]}
    )
    with pytest.raises(anthropic.BadRequestError):
        client.post("/v1/messages", cast_to=object, content=body.encode())


def test_consecutive_messages_of_one_role_are_merged(send_messages):
    assert send_messages(
        [
            *HELLO_MESSAGES,
            build_assistant_message(build_tool_use()),
            build_assistant_message(build_tool_use("b")),
            build_user_message(build_tool_result("b")),
            build_user_message(build_tool_result()),
            *HELLO_MESSAGES,
        ]
    ).content


def test_thinking_is_bound_to_system_tools_and_earlier_messages(send_messages):
    messages = run_conversation(send_messages, 3, system="Rules", tools=[TOOL])
    shortened = [
        *messages[:2],
        build_user_message(messages[2]["content"][0] | {"content": "o"}),
        *messages[3:],
    ]
    for edited in (
        {"messages": messages, "system": "Other rules", "tools": [TOOL]},
        {"messages": messages, "system": "Rules", "tools": [TOOL | {"description": "New"}]},
        {"messages": shortened, "system": "Rules", "tools": [TOOL]},
        {"messages": remove_thinking(messages, 3), "system": "Rules", "tools": [TOOL]},
    ):
        with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
            send_messages(**edited)


def test_oldest_newest_or_all_thinking_may_be_omitted(server, send_messages):
    messages = run_conversation(send_messages, 3, system="Rules")
    send_messages(
        remove_thinking(messages, 1),
        system=[build_text("Rules") | {"cache_control": CACHE_CONTROL}],
        model="claude-opus-5-6",
    )
    send_messages(remove_thinking(messages, 5), system="Rules")
    send_messages(remove_thinking(messages, 1, 3, 5), system="Other rules")
    assert len(server.requests) == 6


def test_modified_thinking_gets_a_400(server, send_messages):
    server.script = emit_thinking("Let me see") + call_tool("Bash")
    messages = run_conversation(send_messages, 1)
    messages[1]["content"][0]["thinking"] = "Something else"
    with pytest.raises(anthropic.BadRequestError, match="signature"):
        send_messages(messages)


def test_cache_is_read_only_for_an_exact_prefix_written_at_a_breakpoint(server, send_messages):
    send_messages(system=LONG_SYSTEM_PROMPT)
    run_conversation(send_messages, 2, system=LONG_SYSTEM_PROMPT, cache_control=CACHE_CONTROL)
    send_messages(
        [build_user_message(build_text("Another start"))],
        system=LONG_SYSTEM_PROMPT,
        cache_control=CACHE_CONTROL,
    )
    send_messages(system=LONG_SYSTEM_PROMPT, cache_control=CACHE_CONTROL, model="claude-opus-5-6")
    send_messages(system=LONG_SYSTEM_PROMPT, cache_control=CACHE_CONTROL, output_config={"effort": "low"})
    send_messages(system="Too short to cache", cache_control=CACHE_CONTROL)
    server.expire_cache()
    send_messages(system=LONG_SYSTEM_PROMPT, cache_control=CACHE_CONTROL | {"ttl": "1h"})
    unmarked, first, second, *misses, short, expired = (request.usage for request in server.requests)
    assert unmarked.input == first.cache_write == second.cache_read == expired.cache_write_1h
    assert second.cache_write == second.prompt - first.prompt > 0
    assert [usage.cache_read for usage in misses] == [0, 0, 0]
    assert short.input == short.prompt


def test_cache_lookback_is_twenty_positions_and_consecutive_calls_are_one(send_messages):
    def get_cache_read_tokens(*messages):
        return send_messages(
            [*HELLO_MESSAGES, *messages], system=LONG_SYSTEM_PROMPT, cache_control=CACHE_CONTROL
        ).usage.cache_read_input_tokens

    get_cache_read_tokens()
    ids = [f"call{number}" for number in range(30)]
    assert get_cache_read_tokens(
        build_assistant_message(*map(build_tool_use, ids)), build_user_message(*map(build_tool_result, ids))
    )
    assert get_cache_read_tokens(build_user_message(*[build_text("near")] * 19))
    assert not get_cache_read_tokens(build_user_message(*[build_text("far")] * 20))


def test_output_never_exceeds_max_tokens_or_the_window(server, send_messages):
    server.script = emit_text("Writing.") + call_tool("Write", content="x" * 5000)
    truncated = send_messages(max_tokens=100)
    assert (truncated.stop_reason, truncated.usage.output_tokens, truncated.content[-1].input) == (
        "max_tokens",
        100,
        {},
    )
    server.script = emit_text("Done").with_options(hidden_tokens=10_000)
    assert send_messages(max_tokens=100).usage.output_tokens == 100
    server.context = 50
    assert send_messages().stop_reason == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        send_messages(system=LONG_SYSTEM_PROMPT)


def test_wrong_key_gets_a_401(server, client):
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_server_lists_models_and_counts_tokens(server, send_messages, client):
    assert MODEL in [model.id for model in client.models.list()]
    assert client.models.retrieve("local").max_input_tokens == server.context
    assert (
        client.messages.count_tokens(model=MODEL, messages=HELLO_MESSAGES).input_tokens
        == send_messages().usage.input_tokens
    )


def test_http_error_has_the_error_body_and_retry_after(server, send_messages):
    server.script = MockHttpError(429, "Slow down", retry_after=7, error_code="ramp_limit_exceeded")
    with pytest.raises(anthropic.RateLimitError) as raised:
        send_messages()
    error = raised.value
    assert (error.type, error.error_code) == ("rate_limit_error", "ramp_limit_exceeded")
    assert error.response.headers["retry-after"] == "7"
    assert not server.rejections


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (emit_text("Hi").with_options(stream_fault="error"), anthropic.APIStatusError),
        (
            emit_text("Hi").with_options(stream_fault="cut", events_before_fault=3),
            anthropic.APIConnectionError,
        ),
        (emit_text("Hi").with_options(stream_fault="silent"), anthropic.APITimeoutError),
        (emit_text("Hi").with_options(stream_fault="bad_json"), json.JSONDecodeError),
        (emit_text("Hi").with_options(stream_fault="bad_utf8"), UnicodeDecodeError),
        (call_tool("Bash", command="ls").with_options(stream_fault="bad_input"), ValueError),
        (MockOutage("cut"), anthropic.APIConnectionError),
        (MockOutage("silent"), anthropic.APITimeoutError),
        (MockOutage("empty"), AssertionError),
        (MockOutage("portal"), AssertionError),
    ],
)
def test_each_fault_raises_the_expected_sdk_error(server, send_messages, answer, error):
    server.script = vary_by_attempt(answer, MockResponse())
    with pytest.raises(error):
        send_messages(timeout=0.2 if error is anthropic.APITimeoutError else 60)
    server.script = MockResponse()
    assert send_messages().stop_reason == "end_turn"


def test_truncated_stream_is_billed_for_its_generated_output(server, send_messages):
    server.script = emit_text("x" * 700).with_options(stream_fault="early_end", events_before_fault=-3)
    assert send_messages().stop_reason is None
    assert server.usage.input == server.requests[0].tokens
    assert 0 < server.usage.output < 200


def test_exception_in_a_script_is_recorded(server, send_messages):
    server.script = route_by_session({})
    with pytest.raises(anthropic.BadRequestError):
        send_messages()
    assert "no entry for the session" in server.rejections[0]
