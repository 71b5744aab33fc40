"""Encoding of requests and decoding of stream events."""

import json

import pytest

from lidloop.model.anthropic_format import (
    MalformedResponseError,
    StreamDecoder,
)
from lidloop.model.anthropic_request import AnthropicEncoder, encode_count_request
from lidloop.model.content import Content, ToolCall, ToolResult
from lidloop.model.prices import Usage
from lidloop.model.request import RequestBuffer, RequestPrefix, Role
from lidloop.model.response import StopReason, UsageMeter

MESSAGE_START = {"type": "message_start", "message": {"usage": {"input_tokens": 7, "output_tokens": 1}}}
TOOL_USE = {"type": "tool_use", "id": "a", "name": "Bash", "input": {}}


def create_block_start(index, block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def create_delta(index, delta_type, **fields):
    return {"type": "content_block_delta", "index": index, "delta": {"type": delta_type, **fields}}


def decode_stream(*events, meter=None):
    decoder = StreamDecoder(meter or UsageMeter())
    stop = {"stop_reason": "tool_use"}
    message_delta = {
        "type": "message_delta",
        "delta": stop,
        "usage": {"input_tokens": None, "output_tokens": 9},
    }
    for event in (MESSAGE_START, *events, message_delta, {"type": "message_stop"}):
        decoder.add_event(event)
    return decoder.build_response()


def test_content_has_the_stored_format():
    assert Content.from_text("é\ud800").encoded == '[{"type":"text","text":"é\ufffd"}]'.encode()
    assert Content.from_blocks(ToolResult("a", "ok"), ToolResult("b", "no", is_error=True)).encoded == (
        b'[{"type":"tool_result","tool_use_id":"a","content":"ok"},'
        b'{"type":"tool_result","tool_use_id":"b","content":"no","is_error":true}]'
    )


def test_consecutive_turns_of_one_role_are_encoded_as_one_message():
    buffer = RequestBuffer(AnthropicEncoder(), RequestPrefix("model", "Rules", []))
    for role, text in (Role.USER, "a"), (Role.USER, "b"), (Role.ASSISTANT, "c"), (Role.USER, "d"):
        buffer.append_turn(role, Content.from_text(text))
    messages = json.loads(encode_count_request(buffer.build_prompt(0), set()).body)["messages"]
    texts = [(message["role"], [block["text"] for block in message["content"]]) for message in messages]
    assert texts == [("user", ["a", "b"]), ("assistant", ["c"]), ("user", ["d"])]


def test_unknown_blocks_and_fields_are_preserved_and_unknown_events_are_ignored():
    blocks = [{"type": "future_block", "data": [1]}, TOOL_USE | {"caller": {"type": "direct"}}]
    response = decode_stream(
        *(create_block_start(index, block) for index, block in enumerate(blocks)),
        {"type": "future_event"},
        create_delta(0, "future_delta"),
    )
    assert json.loads(response.content.encoded) == blocks
    assert response.content.get_tool_calls() == [ToolCall("a", "Bash", {})]


def test_surrogate_pair_split_across_deltas_is_joined_and_a_lone_surrogate_is_replaced():
    deltas = [create_delta(0, "text_delta", text=text) for text in ("\ud83d", "\ude00 \ud800")]
    response = decode_stream(create_block_start(0, {"type": "text", "text": ""}), *deltas)
    assert response.content.get_text() == "😀 \ufffd"


def test_final_usage_keeps_the_counts_that_the_last_event_omits():
    meter = UsageMeter()
    decode_stream(meter=meter)
    assert meter.get_usage(100) == Usage(input_tokens=7, output_tokens=9)


@pytest.mark.parametrize("arguments", ["{", "[]", "3", '{"number": NaN}'])
def test_tool_arguments_that_are_not_a_json_object_give_a_stop_reason_and_no_content(arguments):
    response = decode_stream(
        create_block_start(0, TOOL_USE), create_delta(0, "input_json_delta", partial_json=arguments)
    )
    assert response.stop_reason is StopReason.INVALID_TOOL_ARGUMENTS
    assert response.content.is_empty


@pytest.mark.parametrize(
    "event",
    [
        "text",
        {},
        {"type": "message_start"},
        {"type": "message_delta", "delta": {}, "usage": {"output_tokens": "many"}},
        create_block_start(0, {}),
        create_block_start(0, {"type": "text", "text": 5}),
        create_block_start(0, {"type": "tool_use", "name": "Bash"}),
        create_delta(3, "text_delta", text="no such block"),
    ],
)
def test_invalid_event_is_a_malformed_response(event):
    with pytest.raises(MalformedResponseError):
        decode_stream(event)
