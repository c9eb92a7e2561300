"""Facts about llama-server, as docs/llama-server.md lists them. They must hold for the simulator's model of it too."""

import pytest
import requests

from policies.calls import CacheLayout
from proxy.llama.state_file import read_layout
from tests.contract.servers import Real, Simulated
from tests.sim.server import POISON
from tests.sim.setups import RIG, Setup

TOKENS = list(range(1000, 1700))
RECOMMENDED = {"caches_idle_slots": False, "can_save": True}


@pytest.fixture(params=["real", "simulated"])
def start(request, rig):
    def start(memory, model=None, **options):
        setup = Setup(RIG[memory], rig.build, **options)
        return Real(rig, setup, model) if request.param == "real" else Simulated(setup)

    return start


def test_slots_on_a_server_with_no_flags(start, build):
    server = start("dense")
    server.complete(TOKENS[:100], slot=0)
    server.complete(TOKENS[100:200], slot=1)
    assert server.complete(TOKENS[:101], slot=0).reused == 0
    (first_task, size), (second_task, _) = server.slots()[:2]
    assert first_task > second_task
    assert size == (None if build == "b9222" else 101)


def test_checkpoints_and_files_of_a_hybrid_model(start, build):
    server = start("hybrid", **RECOMMENDED)
    server.complete(TOKENS[:100], 0)
    assert server.act("save", 0) == 100
    server.complete(TOKENS[:120], 0)
    assert server.complete([*TOKENS[:118], 5], 0).reused == (116 if build == "b11434" else 96)
    for slot, prompt, expected in ((1, TOKENS[:110], 100), (2, [*TOKENS[:98], 5], 0)):
        server.act("restore", slot)
        assert server.complete(prompt, slot).reused == expected

    server.complete(TOKENS[:80], slot=3)
    if build == "b9222":
        with pytest.raises(OSError, match=r"(?i)connection|ended prematurely"):
            server.complete(TOKENS[:80], slot=3)
    else:
        assert server.complete(TOKENS[:80], slot=3).reused == 76


def test_a_rollback_into_a_restored_window(start, build):
    server = start("swa", swa_full=True, **RECOMMENDED)
    server.complete(TOKENS, 0)
    server.act("save", 0)
    server.act("restore", 1)
    prompt = [*TOKENS[:500], 5]
    error = abs(server.complete(prompt, slot=1).logprob - server.complete(prompt, slot=2).logprob)
    assert (error > 0.05) is (build != "b9222")


def test_nan_outlives_an_erase_until_it_is_overwritten(start):
    server = start("dense", "nan", keeps_stale_nan=True, **RECOMMENDED)
    server.complete([*TOKENS[:50], POISON], 0, generates=10)
    server.act("erase", 0)
    assert server.complete(TOKENS[:20], 0).logprob is None
    assert server.complete(TOKENS[:256], 0, is_cached=False).logprob is not None


def test_a_rollback_under_swa_full_after_another_slot_has_used_the_shared_pool(start):
    server = start("swa", swa_full=True, ram_mib=0)
    server.complete(TOKENS[-20:], slot=1)
    server.complete(TOKENS, slot=0)
    server.complete(TOKENS[100:450], slot=1)  # it takes the cells that have left the other slot's window
    prompt = [*TOKENS[:500], 5]
    assert abs(server.complete(prompt, slot=0).logprob - server.complete(prompt, slot=2).logprob) > 0.03


@pytest.mark.parametrize(
    ("memory", "options", "layout", "keeps_checkpoints"),
    [
        ("dense", {"slots": 3}, CacheLayout(3, False), False),
        ("hybrid", {}, CacheLayout(1, None), True),
        ("swa", {}, CacheLayout(1, True), True),
        ("swa", {"swa_full": True}, CacheLayout(1, True), False),
    ],
)
def test_what_an_empty_file_and_a_short_prefill_show(start, rig, memory, options, layout, keeps_checkpoints):
    server = start(memory, **options, **RECOMMENDED)
    server.act("save", 0, "empty")
    is_real = isinstance(server, Real)
    assert (read_layout((rig.slot_dir / "empty").read_bytes()) if is_real else server.server.setup.layout) == layout
    assert server.complete(TOKENS[:8]).batch_ends == ([0, 4, 8] if keeps_checkpoints else [0, 8])


def test_the_last_of_two_slot_ids_counts_and_wraps_around(rig):
    twice = b'{"prompt":"a","n_predict":0,"id_slot":1,"id_slot":6}'
    assert requests.post(f"{rig.server('dense').url}/completion", twice, timeout=20).json()["id_slot"] == 2
