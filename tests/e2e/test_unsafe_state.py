"""State that may be wrong is never used or saved.

Without `--slot-dir` the proxy knows only the size of an empty slot's file, which with two or three slots may not tell
whether the model has a window. Such a server is guarded, and so loses its RAM cache, until a snapshot of over 8,192
tokens proves whole. `/v1/messages` cannot be pinned. With images or under `-sps 0` it cannot be kept from the RAM
cache either, so what it leaves in a guarded slot is neither reused nor saved.
"""

import asyncio
import subprocess
from pathlib import Path

import pytest

from tests.rig.models import model_path
from tests.rig.talk import Stream, Talk, assert_same_as_cold, eventually, talk, words
from tests.rig.tap import Tap

pytestmark = pytest.mark.slow

WHOLE_WINDOW = ("-c", "4096", "-np", "1", "--swa-full")
ROOT = Path(__file__).parents[2]
RELEASES = ("00a7176", "7fa434d")


@pytest.mark.parametrize("mishap", ["two-stops", "sigterm", "sigkill", "lost-link"])
def test_a_restored_window_is_not_rolled_back_into_after(rig, mishap):
    server = rig.server("swa", *WHOLE_WINDOW, "--cache-ram", "0", "--slot-save-path", rig.slot_dir)

    async def drop(_):
        raise asyncio.CancelledError

    with Tap(server) as tap:
        proxy = rig.proxy(tap, "--slot-dir", rig.slot_dir, "--drain-timeout", "0.1")
        agent = talk("agent", 600)
        agent.send(proxy)
        talk("other", 400).send(proxy)
        with Stream(proxy, agent.say("next"), max_tokens=3000).read(3):
            if mishap in ("sigterm", "sigkill"):
                proxy.stop() if mishap == "sigterm" else proxy.kill()
                proxy.start()
            elif mishap == "lost-link":
                tap.hook = drop
                tap.cut_connections()
                eventually(lambda: not proxy.status()["upstreams"][0]["ready"])
                tap.hook = None
        if mishap == "two-stops":
            eventually(lambda: proxy.slot_states() == ["warm"])
            Stream(proxy, agent.say("no, stop"), max_tokens=3000).read(3).close()
        eventually(lambda: proxy.get("/usher/ready").ok and server.is_idle())
        assert len(tap.seen("action=restore")) >= 1
        agent.system = agent.system.rsplit(" ", 100)[0] + " changed"
        assert_same_as_cold(server, "swa", agent.send(proxy))


@pytest.mark.parametrize("flags", ["saves", "idle-slots-cleared", "cannot-save"])
def test_a_window_from_the_ram_cache_is_neither_used_nor_saved(rig, flags):
    saving = [] if flags == "cannot-save" else ["--slot-save-path", rig.slot_dir]
    server = rig.server("swa", *(["--swa-full"] if flags == "idle-slots-cleared" else WHOLE_WINDOW), *saving)
    proxy = rig.proxy(server, "--slot-dir", rig.slot_dir)
    text = words(700, "text").split()

    def fork(at, then):
        return Talk("work").say(" ".join(text[:at]) + " changed " + then)

    answers = [each.send(proxy) for each in (fork(700, ""), fork(150, words(400, 0)), fork(560, words(60, 1)))]
    for service in (proxy, server):
        service.stop()
    server.command += ["--cache-ram", "0"]
    for service in (server, proxy):
        service.start()
    assert_same_as_cold(server, "swa", *answers[1:], fork(560, words(60, 1)).say("more").send(proxy))


@pytest.mark.parametrize("flags", ["recommended", "none"])
def test_the_ram_cache_carries_no_state_across_a_change_of_lora(rig, flags):
    layout = ["-np", "1", *rig.recommended] if flags == "recommended" else []
    server = rig.server("dense", *layout, "--lora", model_path("dense-lora"))
    proxy = rig.proxy(server)
    raw = {"prompt": words(200, "raw"), "n_predict": 1, "n_probs": 1, "temperature": 0}
    scaled = {"lora": [{"id": 0, "scale": 0.2}]}
    assert proxy.post("/completion", raw).ok
    talk("other", 200).send(proxy)
    talk("third", 200).send(proxy, **scaled)
    got, cold = (
        proxy.post("/completion", raw | scaled),
        server.post("/completion", raw | scaled | {"cache_prompt": False}),
    )
    got, cold = (reply.json()["completion_probabilities"][0] for reply in (got, cold))
    assert (got["id"], got["logprob"]) == (cold["id"], pytest.approx(cold["logprob"], abs=0.1))


@pytest.mark.parametrize(
    ("model", "change", "is_kept"),
    [
        ("smol", ["--rope-freq-base", "110000"], False),
        ("swa", ["--override-kv", "gemma3.attention.sliding_window=int:200"], False),
        ("hybrid", ["-t", "2", "-ub", "128"], True),
    ],
    ids=["rope-base", "window", "harmless"],
)
def test_a_setting_that_shows_only_at_distant_positions_is_noticed(rig, model, change, is_kept):
    # Work ahead would prefill the tokens of a rejected snapshot, and the request could then rightly reuse them.
    flags = ["--swa-full"] * (model == "swa")
    server, proxy = rig.pair(model, "-c", "2048", *flags, proxy_flags=["--without", "work-ahead"])
    agent = talk("agent", 500)
    agent.send(proxy)
    original = server.command
    for command, expected in (([*original, *change], is_kept), (original, True)):
        for service in (proxy, server):
            service.stop()
        server.command = command
        for service in (server, proxy):
            service.start()
        agent.send(proxy)
        assert (proxy.last_request()["reused_tokens"] > 400) is expected
    assert len(proxy.events("stored snapshots are not used")) >= (not is_kept)


def test_a_known_setting_is_part_of_a_snapshots_identity(rig):
    """It changes too little for any probe to notice."""
    agent, found = talk("agent", 200), []
    for base in ("100000", "100001", "100000"):
        command = rig.server_command("hybrid", "--rope-freq-base", base)
        proxy = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *command)
        agent.send(proxy)
        found.append(proxy.last_request()["reused_tokens"] > 200)
        proxy.stop()
    assert found == [False, False, True]


@pytest.mark.parametrize("release", RELEASES)
def test_snapshots_that_name_no_file_are_kept_and_only_their_tokens_are_used(rig, release):
    archive = subprocess.run(["git", "archive", release, "policies", "proxy"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {release}")
    subprocess.run(["tar", "-x", "-C", rig.folder], input=archive.stdout, check=True)
    server, old_code = rig.server_command("hybrid"), f"import sys; sys.path.insert(0, {str(rig.folder)!r})"
    rig.frees_calls = False
    released = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *server, patch=old_code)
    (agent := talk("agent", 300)).send(released)
    released.stop()
    stored = set(rig.slot_dir.glob("usher-*.bin"))
    proxy = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *server)
    eventually(lambda: proxy.metric("usher_ahead_tokens_total", result="prefilled") > 250)
    assert agent.say("next").send(proxy).timings["cache_n"] > 250
    assert not proxy.metric("usher_transfers_total", action="restore")
    proxy.stop()
    assert stored and stored <= set(rig.slot_dir.iterdir())


@pytest.mark.parametrize("saves", [True, False])
def test_a_window_that_another_slot_may_have_overwritten_is_not_rolled_back_into(rig, saves):
    flags = ["--cache-ram", "0", "--slot-save-path", rig.slot_dir] if saves else []
    server = rig.server("swa", "--swa-full", *flags)
    proxy = rig.proxy(server, "--slot-dir", rig.slot_dir)
    small, large = talk("small", 5, session="small"), talk("large", 700, session="large")
    small.send(proxy)
    large.send(proxy)
    small.say(words(350, "grows")).send(proxy)
    large.system = large.system.rsplit(" ", 200)[0] + " changed"
    answers = [large.send(proxy), large.say("next").send(proxy), large.say("again").send(proxy)]
    # Without saving, b9222 cannot show that it clears the other slot.
    assert answers[-1].timings["cache_n"] > 500 or (rig.build == "b9222" and not saves)
    assert_same_as_cold(server, "swa", *answers)


def test_a_full_pool_does_not_cost_the_stored_snapshots(rig):
    server, proxy = rig.pair("dense", "-c", "2048")
    agent = talk("agent", 900)
    agent.send(proxy)
    agent.say(words(300, "long enough for its save to pay on a busy machine")).send(proxy)
    proxy.stop()
    server.post("/completion", {"prompt": words(1900, "fills"), "n_predict": 0, "id_slot": 3})
    proxy.start()
    assert agent.say("next").send(proxy).timings["prompt_n"] < 50


def test_making_a_reference_costs_no_reply(rig):
    server, proxy = rig.pair("dense", "-np", "1")
    agent = talk("agent", 100)
    for size in (400, 20):
        reply = agent.send(proxy, max_tokens=100, ignore_eos=True, grammar='root ::= "1" [ a-zA-Z]*')
        saves = proxy.metric("usher_transfers_total", action="save")
        agent.messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": words(size, 0)}]
    eventually(lambda: proxy.metric("usher_transfers_total", action="save") > saves and proxy.slot_states() == ["warm"])
    assert agent.cost(proxy, server)[1] < 50


def test_a_dense_model_whose_file_the_proxy_cannot_read_keeps_its_ram_cache(rig):
    (link := rig.folder / "model.gguf").symlink_to(model_path("dense"))
    server = rig.server(None, "-m", link, "-np", "1", *rig.recommended)
    link.unlink()
    proxy = rig.proxy(server)
    replies = [proxy.post("/completion", {"prompt": words(300, name), "n_predict": 2}).json() for name in "abab"]
    assert all(reply["timings"]["cache_n"] > 290 for reply in replies[2:]) or rig.build == "b9222"
