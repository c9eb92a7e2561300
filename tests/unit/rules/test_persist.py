import pytest

from policies.cache.slot_cache import Depth, SlotCache
from policies.calls import Failed, Failure, Prefill, Save, Transferred
from policies.planning import persist
from policies.planning.rules import RenderFirst
from policies.prompts.tokens import pack
from policies.records import Reference
from policies.state.jobs import Saving
from policies.state.steps import Purpose
from policies.views import Verdict
from tests.unit.rules.build import HYBRID, ask, call, made, prompt, saving, server_with, spare, state, store, text

TAIL = Saving(Depth.TAIL)


@pytest.mark.parametrize(
    ("erases", "result", "decision"),
    [
        (False, Failed(Failure.BAD_FILE), Verdict.FAILED),
        (True, Failed(Failure.BAD_FILE), "swap, erase"),
        (True, Transferred(1000, 1_000_000, 0.1), None),
    ],
)
def test_a_failed_save_ends_the_job_unless_the_slot_has_to_be_cleared(erases, result, decision):
    server = server_with(held := state(text(1000)))
    attempt = made(saving(server, held, Saving(Depth.TAIL, erases)), Purpose.SAVE, Save("file"), result)
    assert ask(persist._stop_unless_it_must_clear, attempt, server) == decision


@pytest.mark.parametrize("is_rendered", [False, True])
def test_a_prompt_is_rendered_before_it_is_saved(is_rendered):
    server = server_with(held := state(text(1000), prompt=prompt(text(1000), is_rendered=is_rendered)))
    wanted = None if is_rendered else RenderFirst(held.prompt, with_cut_points=True)
    assert ask(persist._render, saving(server, held, TAIL), server) == wanted


@pytest.mark.parametrize(("held", "plan"), [(spare(text(1, topic=1)), "rewind 996"), (SlotCache(), "erase, swap")])
def test_a_conversation_is_fetched_from_the_ram_cache_through_a_slot_that_the_server_swaps(held, plan):
    server = server_with(held, ram=[entry := state(text(1000), reply=50)])
    assert ask(persist._fetch_from_ram, saving(server, entry, TAIL), server) == plan


def test_a_conversation_that_is_in_its_slot_is_not_fetched():
    server = server_with(held := state(text(1000), reply=50))
    assert ask(persist._fetch_from_ram, saving(server, held, TAIL), server) is None


def test_a_plain_model_is_saved_in_place_and_only_once():
    server = server_with(held := state(text(1000), reply=50))
    attempt = saving(server, held, TAIL)
    assert ask(persist._save_next_cut, attempt, server) == "save 1000"
    store(server, text(1000))
    assert ask(persist._save_next_cut, attempt, server) is None


@pytest.mark.parametrize(("depth", "plan"), [(Depth.TAIL, None), (Depth.FULLY, "rewind 951, save 951")])
def test_a_model_with_checkpoints_is_rewound_to_each_cut_that_its_depth_asks_for(depth, plan):
    server = server_with(held := state(text(1000), reply=50, checkpoints=(950, 995)), **HYBRID)
    attempt = saving(server, held, Saving(depth))
    assert ask(persist._save_next_cut, attempt, server) == "rewind 996, save 996"
    store(server, text(996))
    assert ask(persist._save_next_cut, attempt, server) == plan


@pytest.mark.parametrize(
    ("held", "erases", "can_save", "plan"),
    [
        (state, True, True, "swap, erase"),
        (spare, True, True, "erase"),
        (state, True, False, "scrub by overwriting"),
        (state, False, True, None),
    ],
)
def test_a_slot_that_must_be_cleared_first_goes_to_the_ram_cache_if_it_is_of_use(held, erases, can_save, plan):
    server = server_with(cache := held(text(1000)), can_save=can_save)
    assert ask(persist._clear, saving(server, cache, Saving(erases=erases)), server) == plan


@pytest.mark.parametrize(
    ("is_shutting_down", "is_alike", "has_neighbour", "is_noted"),
    [(True, False, False, True), (False, False, False, False), (True, True, False, False), (True, False, True, False)],
)
def test_a_stop_notes_the_reference_as_a_start_will_ask_for_it(is_shutting_down, is_alike, has_neighbour, is_noted):
    server = server_with(held := state(text(1000)), *[state(text(50, topic=1))] * has_neighbour, shares_pool=True)
    server.is_shutting_down = is_shutting_down
    snapshot = store(server, text(996), reference=Reference(7, {1: -0.5}, is_alike))
    plan = call(persist._note_the_reference_from_its_file, saving(server, held, Saving(Depth.FULLY)), server)
    noting = [step.call.tokens for step in plan or () if step.snapshot and step.snapshot.name == snapshot.name]
    assert noting == [text(996) + pack([7])] * is_noted


@pytest.mark.parametrize(
    ("speculates", "is_awaited", "plan"), [(True, False, "secure 954"), (True, True, None), (False, False, None)]
)
def test_a_save_in_a_pause_leaves_no_more_checkpoints_beside_a_draft(speculates, is_awaited, plan):
    server = server_with(held := state(text(1000)), speculates=speculates, **HYBRID)
    attempt = saving(server, held, Saving(Depth.TAIL, is_awaited=is_awaited))
    made(attempt, Purpose.REWIND, Prefill(text(1000), 951, 950))
    assert ask(persist._take_back_the_checkpoints, attempt, server) == plan
