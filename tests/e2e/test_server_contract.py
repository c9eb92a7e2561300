"""Facts about llama-server itself, as docs/llama-server.md lists them. No proxy is involved."""

import pytest
import requests

from policies.calls import CacheLayout
from proxy.llama.state_file import read_layout
from tests.rig.talk import data_events

TOKENS = list(range(1000, 1700))


def complete(server, tokens, slot=0, **options):
    return server.post("/completion", {"prompt": tokens, "id_slot": slot, "n_predict": 0} | options).json()


def reused(server, tokens, slot=0):
    return complete(server, tokens, slot)["timings"]["cache_n"]


def first_logprob(server, tokens, slot=0, **options):
    return complete(server, tokens, slot, n_predict=1, n_probs=1, temperature=0, **options)["completion_probabilities"][
        0
    ]["logprob"]


def test_slots_on_a_server_with_no_flags(rig):
    server = rig.server("dense")
    complete(server, TOKENS[:100], slot=0)
    complete(server, TOKENS[100:200], slot=1)
    assert reused(server, TOKENS[:101], slot=0) == 0
    first, second = server.get("/slots").json()[:2]
    assert first["id_task"] > second["id_task"]
    assert first.get("n_prompt_tokens") == (None if rig.build == "b9222" else 101)
    twice = b'{"prompt":"a","n_predict":0,"id_slot":1,"id_slot":6}'
    assert requests.post(f"{server.url}/completion", twice, timeout=20).json()["id_slot"] == 2


def test_checkpoints_and_files_of_a_hybrid_model(rig):
    server = rig.server("hybrid", *rig.recommended)
    complete(server, TOKENS[:100])
    assert server.post("/slots/0?action=save", {"filename": "exact"}).json()["n_saved"] == 100
    complete(server, TOKENS[:120])
    assert reused(server, [*TOKENS[:118], 5]) == (116 if rig.build == "b11434" else 96)
    for slot, prompt, expected in ((1, TOKENS[:110], 100), (2, [*TOKENS[:98], 5], 0)):
        server.post(f"/slots/{slot}?action=restore", {"filename": "exact"})
        assert reused(server, prompt, slot) == expected

    complete(server, TOKENS[:80], slot=3)
    if rig.build == "b9222":
        with pytest.raises(requests.ConnectionError):
            complete(server, TOKENS[:80], slot=3)
    else:
        assert reused(server, TOKENS[:80], slot=3) == 76


def test_a_rollback_into_a_restored_window(rig):
    server = rig.server("swa", "--swa-full", *rig.recommended)
    complete(server, TOKENS)
    server.post("/slots/0?action=save", {"filename": "window"})
    server.post("/slots/1?action=restore", {"filename": "window"})
    prompt = [*TOKENS[:500], 5]
    error = abs(first_logprob(server, prompt, slot=1) - first_logprob(server, prompt, slot=2))
    assert (error > 0.05) is (rig.build != "b9222")


def test_nan_outlives_an_erase_until_it_is_overwritten(rig):
    server = rig.server("nan", "-fa", "off", *rig.recommended)
    complete(server, [*TOKENS[:50], 16], n_predict=10)
    server.post("/slots/0?action=erase")
    assert first_logprob(server, TOKENS[:20]) is None
    assert first_logprob(server, TOKENS[:256], cache_prompt=False) is not None


def test_a_rollback_under_swa_full_after_another_slot_has_used_the_shared_pool(rig):
    server = rig.server("swa", "--swa-full", "--cache-ram", "0")
    complete(server, TOKENS[-20:], slot=1)
    complete(server, TOKENS)
    complete(server, TOKENS[100:450], slot=1)  # it takes the cells that have left the other slot's window
    prompt = [*TOKENS[:500], 5]
    assert abs(first_logprob(server, prompt) - first_logprob(server, prompt, slot=2)) > 0.03


@pytest.mark.parametrize(
    ("model", "flags", "layout", "keeps_checkpoints"),
    [
        ("dense", ("-np", "3"), CacheLayout(3, False), False),
        ("hybrid", (), CacheLayout(1, None), True),
        ("swa", (), CacheLayout(1, True), True),
        ("swa", ("--swa-full",), CacheLayout(1, True), False),
    ],
)
def test_what_an_empty_file_and_a_short_prefill_show(rig, model, flags, layout, keeps_checkpoints):
    server = rig.server(model, *flags, *rig.recommended)
    server.post("/slots/0?action=save", {"filename": "empty"})
    assert read_layout((rig.slot_dir / "empty").read_bytes()) == layout
    reply = server.post("/completion", {"prompt": TOKENS[:8], "n_predict": 0, "stream": True, "return_progress": True})
    events = data_events(reply.content.splitlines())
    ends = [event["prompt_progress"]["processed"] for event in events if "prompt_progress" in event]
    assert ends == ([0, 4, 8] if keeps_checkpoints else [0, 8])
