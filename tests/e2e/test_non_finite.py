"""A 200 full of garbage becomes a retry or a clear error.

An honest reply can repeat a token too, so a run of repeats is only a suspicion until one token's probabilities show
NaN. A run from the first token on is held back and probed in its own slot. A later run is replayed in another slot,
and one at a reply's end is probed in its own. A slot is saved only after a varied reply, or a prefill with finite
log-probabilities.
"""

import re

import orjson
import psutil
import pytest
import requests

from tests.rig.models import POISON, model_path
from tests.rig.talk import CHAT, Stream, assert_same_as_cold, data_events, eventually, talk, together, words
from tests.rig.tap import Tap

pytestmark = pytest.mark.slow


def poisoned(call):
    """Makes the real server produce NaN for this call."""
    body = call.body
    if "messages" in body:
        body["messages"][-1]["content"] += POISON
    else:
        body["prompt"] = POISON
    call.raw = orjson.dumps(body)


def is_logit_check(call):
    return call.body.get("response_fields") == ["completion_probabilities"]


def test_a_prompt_that_always_gives_nan_fails_alone(rig):
    """Without flash attention, a NaN left in a freed cache cell spoils every later prompt."""
    server, proxy = rig.pair("nan", "-fa", "off")
    bystander, victim = talk("bystander", 100), talk("victim", 100)
    expected = bystander.send(proxy).text
    victim.send(proxy)
    victim.say(f"read {POISON}")
    before = server.decode_calls()
    streamed = proxy.post(CHAT, victim.body(stream=True, max_tokens=5000))
    assert "non_finite_logits" in streamed.text and '"content":"."' not in streamed.text
    assert server.decode_calls() - before < 300
    cold = talk(f"{POISON} first", 100)
    for path, body in (
        (CHAT, victim.body(max_tokens=12)),
        (CHAT, cold.body()),
        ("/completion", {"prompt": POISON, "n_predict": 12}),
    ):
        response = proxy.post(path, body)
        assert (response.status_code, response.json()["error"]["code"]) == (502, "non_finite_logits")
    assert proxy.metric("usher_retries_total", cause="non_finite") == 4
    assert (
        proxy.metric("usher_non_finite_checks_total", result="confirmed") == len(proxy.events("non-finite logits")) == 8
    )
    assert proxy.get("/usher/ready").ok
    assert (bystander.send(proxy).text, proxy.last_request()["reason"]) == (expected, "warm")
    assert proxy.metric("usher_snapshots") <= 2  # the bystander's


@pytest.mark.parametrize("stream", [True, False])
def test_a_passing_fault_is_retried_before_anything_reaches_the_client(rig, stream):
    faults = [lambda call: CHAT in call.target, is_logit_check]

    async def fail_once(call):
        if faults and faults[0](call):
            faults.pop(0)
            poisoned(call)

    server = rig.server("nan", *rig.recommended)
    with Tap(server) as tap:
        tap.hook = fail_once
        proxy = rig.proxy(tap)
        agent = talk("agent", 100)
        assert agent.send(proxy, stream=stream, max_tokens=80).text == agent.send(server, max_tokens=80).text
        assert not faults and proxy.metric("usher_retries_total", cause="non_finite") == 1


def test_garbage_after_sound_text_ends_the_stream_within_300_tokens(rig):
    """The grammar makes the model itself emit the token that poisons it."""
    server, proxy = rig.pair("nan", "--special")
    grammar = 'root ::= " hello there" <[16]> [^#]*'
    assert server.post("/tokenize", {"content": POISON}).json()["tokens"] == [16]
    stream = Stream(proxy, talk("agent", 50), grammar=grammar, max_tokens=5000).read()
    assert stream.text.startswith("hello there") and len(stream.text) < 300
    assert stream.last["error"]["code"] == "non_finite_logits"
    assert talk("next", 50).send(proxy).text


@pytest.mark.parametrize(
    ("start", "slots"), [("", "1"), ("Result: ", "2"), pytest.param("Result: ", "1", marks=pytest.mark.extended)]
)
def test_a_legitimate_run_is_no_error(rig, start, slots):
    _, proxy = rig.pair("hybrid", "-np", slots)
    options = {"grammar": f'root ::= "{start}" "0"{{260}}', "max_tokens": 400}
    assert talk("a", 20).send(proxy, stream=True, **options).text == start + "0" * 260
    assert proxy.metric("usher_non_finite_checks_total", result="finite") > 0
    assert not proxy.events("non-finite logits")


def test_a_server_that_fails_the_canary_is_not_ready_until_it_passes(rig):
    async def fail_always(call):
        if CHAT in call.target or is_logit_check(call):
            poisoned(call)

    with Tap(rig.server("nan", *rig.recommended)) as tap:
        proxy = rig.proxy(tap)
        tap.hook = fail_always
        response = proxy.post(CHAT, talk("a", 50).body(max_tokens=12))
        assert (response.status_code, response.json()["error"]["code"]) == (503, "upstream_faulty")
        assert proxy.get("/usher/ready").status_code == 503
        tap.hook = None
        eventually(lambda: proxy.get("/usher/ready").ok)
        assert talk("a", 50).send(proxy).text


def test_a_started_server_that_fails_the_canary_is_restarted(rig):
    """Overwriting the mapped weights with NaN makes every prompt fail until the file is put back and reloaded."""
    path, sound = rig.folder / "model.gguf", model_path("dense").read_bytes()
    path.write_bytes(sound)
    proxy = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *rig.server_command(None, "-m", path))
    (first,) = psutil.Process(proxy.process.pid).children()
    with path.open("r+b") as file:
        file.seek(-100_000, 2)
        file.write(b"\xff" * 100_000)
    (rig.folder / "sound.gguf").write_bytes(sound)
    (rig.folder / "sound.gguf").replace(path)
    assert proxy.post(CHAT, talk("a", 50).body(max_tokens=12)).status_code in (502, 503)
    eventually(lambda: proxy.get("/usher/ready").ok)
    assert psutil.Process(proxy.process.pid).children() != [first]
    assert talk("a", 50).say(words(3, 0)).send(proxy).text


@pytest.mark.parametrize(
    ("culprit_streams", "reply_tokens"),
    [
        (False, 30),
        pytest.param(False, 400, marks=pytest.mark.extended),
        pytest.param(True, 400, marks=pytest.mark.extended),
    ],
)
def test_one_prompts_nan_gives_no_other_client_garbage(rig, culprit_streams, reply_tokens):
    server, proxy = rig.pair("nan", "-c", "4096")
    texts, culprits = [], []

    def bystander(number):
        agent, is_last = talk(f"bystander {number}", 100), False
        while not is_last:
            is_last = len(culprits) == 2
            body = agent.body(stream=number > 0, max_tokens=30 if is_last else reply_tokens, ignore_eos=True)
            response = proxy.post(CHAT, body)
            if "non_finite_logits" in response.text:
                assert not is_last and response.text.count('"content":"."') <= 1
            elif number:
                events = data_events(response.content.splitlines())
                texts.append("".join(event["choices"][0]["delta"].get("content") or "" for event in events))
            else:
                texts.append(response.json()["choices"][0]["message"]["content"])

    def culprit():
        for attempt in range(2):
            eventually(lambda: proxy.slot_states().count("busy") == 3 and proxy.metric("usher_token_gap_seconds_count"))
            body = talk(f"culprit {attempt}", 50).say(POISON).body(stream=culprit_streams, max_tokens=300)
            culprits.append(proxy.post(CHAT, body).text)

    together(culprit, *(lambda number=number: bystander(number) for number in range(3)))
    assert all("non_finite_logits" in text for text in culprits)
    assert [text for text in texts if not re.fullmatch("[A-Za-z ]+", text)] == []  # a sound model says only words
    assert_same_as_cold(server, "dense", talk("bystander 0", 100).send(proxy))


@pytest.mark.parametrize("options", [{"n": 2}, {"stop": ["."]}], ids=["two-choices", "stop-word"])
def test_nan_from_a_neighbour_is_caught_in_any_kind_of_reply(rig, options):
    _, proxy = rig.pair("nan", "-c", "4096")

    def culprit():
        eventually(lambda: any(slot["is_processing"] for slot in proxy.get("/slots").json()))
        return proxy.post(CHAT, talk("culprit", 50).say(POISON).body(max_tokens=100))

    body = talk("bystander", 100).body(max_tokens=300, ignore_eos=True, **options)
    reply, _ = together(lambda: proxy.post(CHAT, body).json(), culprit)
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"length"}
    assert not any("." in choice["message"]["content"] for choice in reply["choices"])


@pytest.mark.extended
def test_an_honest_run_survives_neighbours_that_are_refused_or_leave(rig):
    _, proxy = rig.pair("dense")
    stream = Stream(proxy, talk("a", 20), grammar='root ::= "x = " "0"{700}', ignore_eos=False).read(1)
    assert proxy.post(CHAT, talk("refused", 20).body(response_format={"type": "none"})).status_code >= 400
    with pytest.raises(requests.Timeout):
        proxy.post(CHAT, talk("leaves", 900).body(max_tokens=500, ignore_eos=True), timeout=0.4)
    assert stream.read().text.endswith("0" * 700) and not proxy.events("non-finite logits")


def test_a_doubtful_reply_waits_only_for_the_neighbours_that_it_had(rig):
    _, proxy = rig.pair("dense")
    served, is_done = [], []

    def neighbour(name):
        while not is_done and len(served) < 20:
            served.append(talk(name, 20).send(proxy, max_tokens=60 + 17 * len(name), ignore_eos=True))

    def doubtful():
        eventually(lambda: served)
        before = len(served)
        assert talk("short", 5).send(proxy, max_tokens=1, grammar='root ::= "."').text == "."
        is_done.append(len(served) - before)

    together(doubtful, lambda: neighbour("a"), lambda: neighbour("bb"))
    assert is_done[0] <= 5
