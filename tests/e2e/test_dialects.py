"""Responses, Messages and raw prompts get what chat completions get."""

import anthropic
import openai
import orjson
import pytest
from aiohttp import web

from proxy.commands.bench.meter import trie_size
from proxy.http import dialects
from tests.rig.talk import CHAT, Stream, eventually, talk, together, tool, words
from tests.rig.tap import Tap

SCHEMA = tool("read")["function"]["parameters"]


def responses_body(system, task, turn):
    items = [{"type": "message", "id": f"msg{turn}", "role": "user", "content": [{"type": "input_text", "text": task}]}]
    if turn:
        items += [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "let me look"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "looking"}]},
            {"type": "function_call", "call_id": "c1", "name": "read", "arguments": '{"task":"é"}'},
            {"type": "function_call_output", "call_id": "c1", "output": words(80, task)},
        ]
    tools = [{"type": "function", "name": "read", "description": "Reads", "parameters": SCHEMA}, {"type": "web_search"}]
    return {"instructions": system, "input": items, "tools": tools, "max_output_tokens": 3, "temperature": 0}


def messages_body(system, task, turn):
    marked = [{"type": "text", "text": task, "cache_control": {"type": "ephemeral"}}]
    messages = [{"role": "user", "content": task if turn else marked}]
    if turn:
        blocks = [
            {"type": "thinking", "thinking": "let me look", "signature": ""},
            {"type": "text", "text": "looking"},
            {"type": "tool_use", "id": "c1", "name": "read", "input": {"task": "é"}},
        ]
        result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": words(80, task)}]}
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch=0000{turn};"}
    tools = [{"name": "read", "description": "Reads", "input_schema": SCHEMA}]
    system = [billing, {"type": "text", "text": system}]
    return {"system": system, "messages": messages, "tools": tools, "max_tokens": 3, "temperature": 0}


def text_of(path, response):
    assert response.status_code == 200, response.text
    reply = response.json()
    return (reply["content"] if path == "/v1/messages" else reply["output"][0]["content"])[0]["text"]


@pytest.mark.parametrize(("path", "make"), [("/v1/responses", responses_body), ("/v1/messages", messages_body)])
def test_three_siblings_and_their_second_turns_prefill_close_to_the_floor(rig, path, make):
    server, proxy = rig.pair(rig.hybrid)
    bodies = [[make(words(900, "shared"), f"{n} {words(70, n)}", turn) for n in range(3)] for turn in range(2)]
    before = server.prefilled()
    first = together(*(lambda body=body: proxy.post(path, body | {"stream": True}) for body in bodies[0]))
    second = together(*(lambda body=body: proxy.post(path, body) for body in bodies[1]))
    prefilled = server.prefilled() - before
    chats = [dialects.BY_PATH[path].chat_form(body) for turn in bodies for body in turn]
    texts = [server.post("/apply-template", chat).json()["prompt"] for chat in chats]
    floor = trie_size([server.post("/tokenize", {"content": text}).json()["tokens"] for text in texts])
    assert prefilled <= 1.1 * floor
    assert [reply.headers["X-Usher-Conversation"] for reply in first] == [
        r.headers["X-Usher-Conversation"] for r in second
    ]
    assert len({slot["conversation"] for slot in proxy.station()["slots"]} - {None}) == 3
    assert not proxy.events("cannot reproduce a prompt")
    assert proxy.metric("gen_ai_server_time_to_first_token_seconds_count", route=path[4:]) == 6
    assert text_of(path, second[0]) == text_of(path, rig.server(rig.hybrid).post(path, bodies[1][0]))


def test_a_prompt_that_the_server_counts_differently_is_only_forwarded(rig):
    async def miscount(call):
        return web.json_response({"input_tokens": 1}) if "count_tokens" in call.target else None

    with Tap(rig.server("dense", *rig.recommended)) as tap:
        tap.hook = miscount
        proxy = rig.proxy(tap)
        assert text_of("/v1/messages", proxy.post("/v1/messages", messages_body(words(200, 0), "task", 0)))
        assert proxy.last_request()["steps"] == ["forward"]
        assert len(proxy.events("cannot reproduce a prompt")) == 1


def test_a_message_that_lands_elsewhere_causes_no_pin_to_its_slot(rig):
    """With similarity off, the server puts it in the least recently used slot, whichever was prepared."""
    server, proxy = rig.pair("dense", "-np", "2", "-sps", "0")
    agent = talk("agent", 100)
    home = agent.send(proxy).slot
    body = messages_body(words(100, 0), "task", 0) | {"stream": True, "max_tokens": 3000}
    with proxy.post("/v1/messages", body, stream=True):
        (busy,) = (slot["id"] for slot in server.get("/slots").json() if slot["is_processing"])
        assert str(busy) == home
        assert agent.say("next").send(proxy).slot != home
        assert not server.is_idle()


@pytest.mark.parametrize("path", ["/completion", "/v1/completions", "/chat/completions", "/responses"])
def test_other_routes_keep_their_slots(rig, path):
    _, proxy = rig.pair("dense")

    def send(text):
        body = {"prompt": text, "input": text, "messages": [{"role": "user", "content": text}], "max_tokens": 2}
        response = proxy.post(path, body | {"max_output_tokens": 2})
        assert response.status_code == 200
        return response.headers["X-Usher-Slot"], response.headers["X-Usher-Reason"]

    homes = [send(words(100, name))[0] for name in "ab"]
    more = " and more" if path.endswith(("/completion", "v1/completions")) else ""
    assert [send(words(100, name) + more) for name in "ab"] == [(slot, "warm") for slot in homes]
    assert homes[0] != homes[1]


def test_infill_keeps_its_slot(rig):
    fim = [f"tokenizer.ggml.fim_{part}_token_id=int:{number}" for number, part in enumerate(("pre", "suf", "mid"), 3)]
    _, proxy = rig.pair("dense", "--override-kv", ",".join(fim))
    bodies = [{"input_prefix": words(100, name), "input_suffix": "end", "n_predict": 2} for name in "ab"]
    homes = [proxy.post("/infill", body).json()["id_slot"] for body in bodies]
    again = [proxy.post("/infill", body | {"prompt": " more"}).json() for body in bodies]
    assert [reply["id_slot"] for reply in again] == homes and homes[0] != homes[1]
    assert all(reply["timings"]["cache_n"] >= 100 for reply in again)


def test_the_official_sdks_stream_tool_calls_after_a_wait(rig):
    """The model opens a call, and the schema allows only one."""
    _, proxy = rig.pair("caller", "-np", "1", proxy_flags=["--keep-alive", "0.05"])
    task = "summarise the file for me"
    schema = {"type": "object", "properties": {"task": {"const": task}}, "required": ["task"]}
    openai_client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="none")
    anthropic_client = anthropic.Anthropic(base_url=proxy.url, api_key="none")
    messages = [{"role": "user", "content": "go"}]

    def chat():
        tools = [{"type": "function", "function": {"name": "read", "parameters": schema}}]
        options = {"tools": tools, "tool_choice": "required", "max_tokens": 200, "parallel_tool_calls": False}
        with openai_client.chat.completions.stream(model="m", messages=messages, **options) as stream:
            final = stream.get_final_completion()
        assert final.id.startswith("chatcmpl-") and "caller" in final.model
        return orjson.loads(final.choices[0].message.tool_calls[0].function.arguments)

    def responses():
        tools = [{"type": "function", "name": "read", "parameters": schema}]
        options = {"tools": tools, "tool_choice": "required", "max_output_tokens": 200, "parallel_tool_calls": False}
        events = list(openai_client.responses.create(model="m", input="go", stream=True, **options))
        return orjson.loads(events[-1].response.output[-1].arguments)

    def message():
        options = {"tools": [{"name": "read", "input_schema": schema}], "tool_choice": {"type": "any"}}
        with anthropic_client.messages.stream(model="m", messages=messages, max_tokens=200, **options) as stream:
            return next(block.input for block in stream.get_final_message().content if block.type == "tool_use")

    def free_the_slot():
        eventually(lambda: proxy.station()["queued"] == 3)
        busy.read(60).close()

    busy = Stream(proxy, talk("busy", 20)).read(1)
    assert together(chat, responses, message, free_the_slot)[:3] == [{"task": task}] * 3
    assert proxy.post(CHAT, {"messages": [{"role": "user", "content": task}], "max_tokens": 1}).ok
    assert proxy.last_request()["role"] == "sub-agent"
