import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.inputs import conversation

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Add these.\n\n1 2"}
PARTS = [{"type": "text", "text": "Add these.\n\n"}, {"type": "text", "text": "1 2"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, USER]},
        {"messages": json.dumps([SYSTEM, USER])},
        {"messages": [{**SYSTEM, "role": "developer"}, {**USER, "content": PARTS, "name": None}]},
        {"messages": None, " Prompt": USER["content"], "System": "Be brief."},
        {"prompt": USER["content"].encode(), "system": "Be brief."},
        {"prompt": [SYSTEM, USER]},
        {"system": "Be brief.", "instruction": "Add these.", "input": "1 2", "output": "3"},
        {"system": "Be brief.", "instruction": "Add these.", "instances": [{"input": "1 2"}]},
        {
            "conversations": [
                {"from": "system", "value": "Be brief."},
                {"from": "human", "value": USER["content"]},
                {"from": "gpt", "value": "3"},
            ]
        },
        {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [SYSTEM, USER]}},
    ],
)
def test_every_shape_gives_the_same_messages(row):
    assert conversation(row).messages == [SYSTEM, USER]


def test_turns_follow_the_system_message():
    request = conversation({"turns": ["One", "Two"], "system": "Be brief."})
    assert (request.messages, request.turns) == ([SYSTEM], ["One", "Two"])


def test_tool_calls_and_a_last_assistant_message_are_kept():
    call = {"id": "1", "function": {"name": "add", "arguments": '{"a": 1}'}}
    result = {"role": "tool", "content": "3", "tool_call_id": "1"}
    opening = {"role": "assistant", "content": "The sum"}
    messages = [USER, {"role": "assistant", "content": None, "tool_calls": [call]}, result, opening]
    request = conversation({"messages": messages, "tools": [{"type": "function"}]})
    assert request.messages[1]["tool_calls"][0]["function"]["arguments"] == {"a": 1}
    assert (request.messages[2:], request.tools) == ([result, opening], [{"type": "function"}])


def test_a_batch_request_brings_its_parameters():
    body = {
        "model": "gpt-4o",
        "messages": [USER],
        "temperature": 0,
        "max_completion_tokens": 9,
        "stop": None,
        "logprobs": True,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "array"}}},
    }
    request = conversation({"custom_id": "a", "body": body})
    assert request.sampling == {"temperature": 0, "max_tokens": 9, "logprobs": 0}
    assert request.schema == {"type": "array"}
    body |= {"top_p": 0, "response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}
    request = conversation({"custom_id": "a", "body": body})
    assert (request.sampling["top_p"], request.sampling["top_k"]) == (1, 1)
    assert request.schema == {"type": "object"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"Ticket Text": "a"}, r'row\["Ticket Text"\]'),
        ({"prompt": " "}, "`prompt` is empty"),
        ({"prompt": 5}, "must be text, not 5"),
        ({"messages": []}, "must be a list"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "message 1 has the role 'narrator'"),
        ({"messages": [{**USER, "content": [{"type": "image_url"}]}]}, "only text"),
        ({"custom_id": "a", "url": "/v1/embeddings", "body": {}}, "not /v1/embeddings"),
    ],
)
def test_an_unusable_row_is_explained(row, message):
    with pytest.raises(ValueError, match=message):
        conversation(row)


WORDS = st.sampled_from(
    [
        "messages",
        "prompt",
        "turns",
        "conversations",
        "instruction",
        "instances",
        "input",
        "system",
        "tools",
        "body",
        "custom_id",
        "role",
        "content",
        "from",
        "value",
        "type",
        "text",
        "tool_calls",
        "function",
        "user",
        "gpt",
        "response_format",
    ]
)
ANYTHING = st.recursive(
    st.none() | st.integers(0, 1) | WORDS | st.just(USER),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.dictionaries(WORDS, ANYTHING, max_size=4))
def test_any_row_gives_text_messages_or_a_reason(row):
    try:
        request = conversation(row)
    except ValueError:
        return
    assert request.messages or request.turns
    assert all(isinstance(message["content"], str) for message in request.messages)
