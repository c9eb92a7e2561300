"""Facts about llama-server on which the proxy relies. They must hold for the simulator's model of it too.

They were seen on the CPU builds b9222, b9864 and b11434, and hold on all three unless builds are named. The proxy goes
by behaviour, since packaged builds report no version. This module checks the facts marked *. The others show in the
tests of the features that depend on them, and in the doctor's.

Ways to a wrong answer under a 200:

- A pin to a busy slot swaps its state, if the RAM cache is on (b9864, b11434).
- `erase` and `restore` keep the slot's old checkpoints (b9222, b9864). One uncached token drops them.
- A slot, a snapshot or the RAM cache is reused under other LoRA scales.
* Under `--swa-full`, a file or the RAM cache holds only the last window (b9864, b11434).
* Under `--swa-full`, the slots of a shared pool overwrite what has left each other's window.
- A batch of several ubatches drops cells of a sliding window, in a shared pool or after a rollback or a restore
  (b11434). With `tiny-gemma` and no proxy, such an answer was up to 0.07 from a cold run in log-probability, where all
  others were within 0.003. The server ends if a batch is too small for its drafts, so `-b` cannot always be lowered.
- A snapshot is restored under other RoPE or window settings.
* NaN stays in freed cache cells, and spoils later prompts (always with `-fa off`).

Ways to a crash, both on b9222:

* A prompt comes that a hybrid slot holds to its last token, or that ends exactly at a checkpoint.
- A cut file is restored.

Slots:

* With no flags, any request that starts moves the idle slots to the RAM cache and clears them. A pin to an empty slot
  skips that cache.
- With the RAM cache on, a slot is swapped when a request would keep under half of it. On b9222 a pin never swaps.
- The RAM cache is scanned oldest first, and a later entry wins only if more of it is kept and it shares more. A load
  uses the entry up. A swap stores before it loads, and an entry that is larger than `--cache-ram` is refused.
* Of two `id_slot` keys the last counts, and an id out of range wraps around. `/v1/messages` drops the field.
* Task ids in `/slots` only grow, which shows where an unpinned request landed.
- A hang-up is noticed only after a second without any result, and an answer to `/slots` is a result.
- After a stream the server closes the connection, though its header says keep-alive.
* `/slots` reports a slot's size on b9864 and later. On b9222 only a save or an erase tells it.

Prefill and checkpoints:

* `/completion` with `n_predict: 0` leaves exactly its prompt in the slot.
- On b9864 every user message ends a batch, and a chat request cannot turn that off.
* Hybrid and sliding-window models roll back only to a checkpoint. b11434 makes one 4 tokens before a prompt's end.
  b9222 does too, if that is more than 64 tokens after the last one. b9864 makes one at the last match of
  `message_delimiters`. A slot keeps `--ctx-checkpoints`, 32 by default. On b11434 a slot that is nearly full first
  drops each checkpoint of an earlier request that lies within 8,192 tokens after another.
* A server that keeps checkpoints gives a prompt's last four tokens a batch of their own. Under `--swa-full` it keeps
  none.

Routes:

- A route is a regular expression that starts with `--api-prefix`, but one with a parameter, such as `/slots/N`, is
  compared as text. A path is decoded once before it is matched, `%uXXXX` included.
- `/v1/messages` reports no drafts and no log-probabilities.

Save and restore:

* A file holds no checkpoints, so a hybrid slot that is saved after its reply restores and then reuses nothing.
* The file of an empty slot shows whether the pool is shared, and whether the model has a window.
- A file holds no draft model's state. A restore beside a draft needs an `erase` first, or the server can fail.
- On b9864 and b11434 a restored sliding window is reused only with one more cell. Its file has version 2 on b9864, 3
  on b10867 to b11401, and 4 on b11434.
- A restore into a full shared pool fails. It does not purge idle slots as a prefill does.
- On b9222 a failed save answers 200 with `n_written: 0`. With a projector, b9222 and b9864 refuse to save.
"""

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
