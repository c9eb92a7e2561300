"""Requests with several system messages, under a template that refuses them and under one that takes them."""

import pytest

from tests.rig.front import TOOLS, Front, say, text
from tests.rig.talk import CHAT

RULES, MORE_RULES, NOTE, TASK, RESULT = (text(size, size) for size in (200, 31, 32, 33, 150))
SCHEMA = TOOLS[0]["function"]["parameters"]
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": "{}"}}


def chat_body(turn):
    messages = [say("system", RULES), say("developer", MORE_RULES), say("user", TASK)]
    loop = [say("assistant", "") | {"reasoning_content": "look", "tool_calls": [CALL]}]
    loop += [say("tool", RESULT) | {"tool_call_id": "c1"}, say("system", NOTE)]
    return {"messages": messages + loop * turn, "tools": TOOLS, "max_tokens": 2}


def responses_body(turn):
    items = [say("developer", [{"type": "input_text", "text": MORE_RULES}]), say("user", TASK)]
    loop = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "look"}]},
        {"type": "function_call", "call_id": "c1", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": RESULT},
        say("developer", NOTE),
    ]
    tools = [{"type": "function", "name": "read", "parameters": SCHEMA}]
    return {"instructions": RULES, "input": items + loop * turn, "tools": tools, "max_output_tokens": 2}


def messages_body(turn):
    call = {"type": "tool_use", "id": "c1", "name": "read", "input": {}}
    loop = [
        say("assistant", [{"type": "thinking", "thinking": "look", "signature": ""}, call]),
        say("user", [{"type": "tool_result", "tool_use_id": "c1", "content": RESULT}]),
        say("system", NOTE),
    ]
    messages = [say("user", TASK), say("system", MORE_RULES), *loop * turn]
    return {"system": RULES, "messages": messages, "tools": [{"name": "read", "input_schema": SCHEMA}], "max_tokens": 2}


BODIES = {CHAT: chat_body, "/v1/responses": responses_body, "/v1/messages": messages_body}


def start(rig, model, *, proxied=True, options=""):
    return rig.run(Front(rig, model, "-c 8192 -np 1", proxied=proxied, options=options))


def test_each_dialect_is_served_and_earlier_turns_keep_their_prefix(rig):
    alone, front = start(rig, "tiny-qwen", proxied=False), start(rig, "tiny-qwen")
    keeps_prefix = rig.hybrid == "hybrid"
    for path, body in BODIES.items():
        records = []
        for turn in range(3):
            assert alone.post(path, body(turn)).status_code in (400, 500)  # older builds say 400
            assert front.post(path, body(turn)).status_code == 200
            records.append(front.last_request())
        assert [record["merged_system_messages"] for record in records] == [1, 2, 3]
        assert records[2]["prompt_tokens"] - records[1]["prompt_tokens"] > 150 + 32
        assert records[2]["reused_tokens"] >= (records[1]["prompt_tokens"] - 8 if keeps_prefix else 1)
        assert len({record["conversation"] for record in records}) == 1


def test_the_answer_is_that_to_the_merged_chat(rig):
    alone, front = start(rig, "tiny-qwen", proxied=False), start(rig, "tiny-qwen")
    body = chat_body(1) | {"temperature": 0, "max_tokens": 8}
    _, _, user, reply, result, _ = body["messages"]
    by_hand = [say("system", f"{RULES}\n\n{MORE_RULES}"), user, reply, result | {"content": f"{RESULT}\n\n{NOTE}"}]
    expected, got = alone.post(CHAT, body | {"messages": by_hand}).json(), front.post(CHAT, body).json()
    assert got["choices"] == expected["choices"]
    assert got["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]


def test_a_request_that_works_directly_is_not_touched(rig):
    alone, front = start(rig, "tiny-glm", proxied=False), start(rig, "tiny-glm")
    for path, body in BODIES.items():
        for turn in (1, 2):
            usage = alone.post(path, body(turn)).json()["usage"]
            assert front.post(path, body(turn)).status_code == 200
            size = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
            record = front.last_request()
            assert (record["prompt_tokens"], record["merged_system_messages"]) == (size, None)


@pytest.mark.parametrize(
    ("options", "messages"),
    [
        ("--without system-merging", chat_body(0)["messages"]),
        ("", [say("system", RULES), say("system", NOTE), say("narrator", TASK)]),
    ],
    ids=["turned off", "refused for another reason"],
)
def test_the_servers_own_refusal_is_relayed(rig, options, messages):
    alone, front = start(rig, "tiny-qwen", proxied=False), start(rig, "tiny-qwen", options=options)
    expected, got = (each.post(CHAT, {"messages": messages, "max_tokens": 2}) for each in (alone, front))
    assert not expected.ok
    assert (got.status_code, got.json()) == (expected.status_code, expected.json())
