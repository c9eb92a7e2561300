"""Whatever the proxy itself writes into a stream, each client's parser comes to the result that it gets directly.

Vercel's Responses parser wants `created_at` and `model` in `response.created`. b11434 sends neither, so that parser
reports an error with or without the proxy.
"""

import asyncio
import json
import subprocess
from pathlib import Path

import aiohttp
import anthropic
import openai
import pytest

from proxy.llama import sse
from tests.clients.installation import libraries_folder, node_bin
from tests.rig.scripted import BREAK, CALL, CAUSE, FAIL, GATEWAY, REFUSE, SIZED, WORDS, Scripted, chat_events
from tests.rig.talk import CHAT, Stream, eventually, talk, together

SCRIPT = (Path(__file__).parents[1] / "clients" / "libraries.mjs").read_text()
WANTS_EVENTS = {"User-Agent": "QwenCode/1"}
OF_ONE_CONNECTION = {"date", "connection", "keep-alive"}


@pytest.fixture
async def urls(rig, aiohttp_server):
    """Those of the server and of a proxy before it."""
    direct = str((await aiohttp_server(Scripted().application())).make_url("")).rstrip("/")
    proxy = await asyncio.to_thread(rig.proxy, direct, "--keep-alive", "0.05")
    return direct, proxy.url


@pytest.fixture(scope="module")
def javascript():
    """Gives what each library of `libraries.mjs` makes of a reply."""
    command, folder = [node_bin() / "node", "--input-type=module", "-e", SCRIPT], libraries_folder()

    async def run(*arguments):
        return json.loads(await asyncio.to_thread(subprocess.check_output, [*command, *arguments], cwd=folder))

    return run


def asking(prompt):
    return {"model": "m", "messages": [{"role": "user", "content": prompt}]}


async def by_chat(url, prompt, headers=None):
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, default_headers=headers)
    async with client, client.chat.completions.stream(**asking(prompt)) as stream:
        return await stream.get_final_completion()


async def by_chat_with_events(url, prompt):
    return await by_chat(url, prompt, WANTS_EVENTS)


async def by_responses(url, prompt):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        return [event async for event in await client.responses.create(model="m", input=prompt, stream=True)]


async def by_messages(url, prompt):
    client = anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0)
    async with client, client.messages.stream(**asking(prompt), max_tokens=50) as stream:
        return await stream.get_final_message()


def shared_headers(response):
    headers = {name.lower(): value for name, value in response.headers.items()}
    return {k: v for k, v in headers.items() if k not in OF_ONE_CONNECTION and not k.startswith("x-usher-")}


async def streamed(url, prompt, headers=None):
    body = asking(prompt) | {"input": prompt, "stream": True}
    async with aiohttp.request("POST", url, json=body, headers=headers) as response:
        return shared_headers(response), sse.EventSplitter().feed(await response.read())


@pytest.mark.parametrize("ask", [by_chat, by_chat_with_events, by_responses, by_messages])
async def test_the_python_sdks_get_the_direct_result(urls, ask):
    direct, proxied = [await ask(url, CALL) for url in urls]
    assert proxied == direct
    for url in urls:
        for prompt, cause in ((REFUSE, CAUSE), (FAIL, CAUSE), (GATEWAY, "502|Bad Gateway")):
            with pytest.raises((openai.APIError, anthropic.APIError), match=cause):
                await ask(url, prompt)


async def test_a_chat_keep_alive_names_nothing_that_the_server_has_not(urls):
    async def own_events(headers):
        _, events = await streamed(urls[1] + CHAT, CALL, headers)
        return [sse.json_object(data) for each in events if each not in chat_events() and (data := sse.data_of(each))]

    own = await own_events({})
    assert {(event["id"], event["model"], event["created"]) for event in own} == {
        ("", "", 0),
        ("chatcmpl-1", "fake", 1),
    }
    assert own[0]["choices"][0]["delta"] == {"role": "assistant"}  # LangChain takes the message's type from it
    assert not await own_events({"X-Stainless-Lang": "js"})
    assert not await own_events({"User-Agent": "ai/5 ai-sdk/provider-utils/3"})


async def test_an_error_event_has_the_fields_that_vercels_parsers_insist_on(urls):
    for prompt in (REFUSE, GATEWAY):
        _, events = await streamed(f"{urls[1]}/v1/responses", prompt)
        failed = sse.json_object(sse.data_of(events[-1]))
        assert failed["sequence_number"] == 0 and failed["error"]["type"] and failed["error"]["code"].isdecimal()


async def test_a_stream_whose_length_a_gateway_has_stated_arrives_whole(rig, aiohttp_server):
    pauses = iter([0, 0.3])
    server = await aiohttp_server(Scripted(lambda: asyncio.sleep(next(pauses))).application())
    proxy = await asyncio.to_thread(rig.proxy, str(server.make_url("")).rstrip("/"), "--keep-alive", "0.1")
    _, events = await streamed(proxy.url + CHAT, SIZED)
    assert len(events) > len(chat_events()) and events[-1] == chat_events()[-1]


async def test_early_headers_are_those_of_the_servers_own_stream(urls):
    for path, headers in ((CHAT, {}), ("/v1/messages", {"Origin": "http://localhost"})):
        (direct, _), (proxied, _) = [await streamed(url + path, CALL, headers) for url in urls]
        assert proxied == direct


@pytest.mark.slow
def test_early_headers_are_those_of_a_real_servers_stream(rig):
    server, proxy = rig.pair("dense", "-np", "1", proxy_flags=["--keep-alive", "0.05"])
    body, page = talk("a", 20).body(max_tokens=2, stream=True), {"Origin": "http://localhost"}

    def free_the_slot():
        eventually(lambda: proxy.station()["queued"] == 1)
        busy.read(200).close()

    busy = Stream(proxy, talk("busy", 20)).read(1)
    early, _ = together(lambda: proxy.post(CHAT, body, headers=page), free_the_slot)
    assert early.headers["X-Usher-Reason"] == "queued"
    assert shared_headers(early) == shared_headers(server.post(CHAT, body, headers=page)) | {"x-accel-buffering": "no"}


@pytest.mark.extended
async def test_the_javascript_libraries_get_the_direct_answer(javascript, urls):
    direct, proxied = [await javascript(url, CALL) for url in urls]
    assert proxied == direct
    # Vercel's Responses parser wants fields that the server's own events lack.
    for name in direct.keys() - {"vercel responses"}:
        assert "".join(WORDS) in str(direct[name]) and "read" in str(direct[name]), (name, direct[name])


@pytest.mark.extended
async def test_they_get_it_after_chat_events_too(javascript, urls):
    direct, proxied = [await javascript(url, CALL, WANTS_EVENTS["User-Agent"]) for url in urls]
    # These keep the first event's names, which no keep-alive can know. Under their own user agents they get comments.
    direct["langchain chat"]["answer"]["id"] = ""
    direct["vercel compatible 1"]["answer"] |= {"id": "", "modelId": ""}
    chats = [name for name in direct if "responses" not in name]  # only Codex gets events there
    assert {name: proxied[name] for name in chats} == {name: direct[name] for name in chats}


@pytest.mark.extended
@pytest.mark.parametrize(("prompt", "cause"), [(REFUSE, CAUSE), (GATEWAY, "502")])
async def test_the_javascript_libraries_read_an_error_after_early_headers(javascript, urls, prompt, cause):
    for name, result in (await javascript(urls[1], prompt)).items():
        assert cause in result["error"] and "Validation" not in result["error"], name


@pytest.mark.extended
async def test_the_javascript_libraries_see_a_failed_stream_as_they_do_directly(javascript, urls):
    direct, proxied = [await javascript(url, FAIL) for url in urls]
    assert proxied == direct
    assert all("error" in result for result in (await javascript(urls[1], BREAK)).values())
