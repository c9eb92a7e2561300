import pytest

from policies.cache import memory
from policies.cache.model import Query, ServerModel
from policies.cache.slot_cache import Ending, Seat, SlotCache
from tests.unit.rules.build import HYBRID, TOKEN_BYTES, call, server_with, state, text


def model_with(*ram, **facts):
    return server_with(ram=ram, **facts).model


def query(tokens, *user_starts):
    return Query(tokens, len(tokens), user_starts)


def sizes(states):
    return [each.held_tokens for each in states]


@pytest.mark.parametrize(("size", "similarity", "picked"), [(1000, 0.1, 1), (6000, 0.1, 2), (1000, 0, 2)])
def test_the_most_similar_slot_is_picked_if_it_holds_enough_and_else_the_longest_idle(size, similarity, picked):
    seats = [Seat(cache=state(text(held)), used_at=at) for held, at in ((300, 2), (600, 3), (0, 1))]
    assert model_with(similarity=similarity).pick(query(text(size)), seats) is seats[picked]


def test_of_slots_that_were_never_used_the_last_is_picked():
    seats = [Seat(), Seat()]
    assert model_with().pick(query(text(1000)), seats) is seats[1]


@pytest.mark.parametrize(("shared", "size", "swaps"), [(500, 1000, False), (499, 1000, True), (1000, 10_000, True)])
def test_a_slot_is_swapped_if_the_prompt_keeps_under_half_of_it_or_is_not_similar(shared, size, swaps):
    start = model_with().start(query(text(size, topic=1, shared=shared)), state(text(1000)))
    assert (start.swaps, start.reused, start.moved_tokens) == (swaps, shared, 1000 * swaps)


@pytest.mark.parametrize(("is_pinned", "reused"), [(True, 0), (False, 900)])
def test_a_pin_to_an_empty_slot_skips_the_ram_cache(is_pinned, reused):
    assert model_with(state(text(900))).start(query(text(1000)), SlotCache(), is_pinned=is_pinned).reused == reused


def test_a_launch_exchanges_the_slot_for_the_entry_that_it_loads():
    model, seat = model_with(entry := state(text(900))), Seat(cache=state(text(2000, topic=1)))
    start = model.launch(query(text(1000)), seat, is_pinned=True)
    assert (seat.cache, sizes(model.ram), start.reused, start.moved_tokens) == (entry, [2000], 900, 2900)


@pytest.mark.parametrize(
    ("entries", "reused"),
    [
        ([(500, 500), (900, 1000)], 500),
        ([(900, 1000), (500, 500)], 900),
        ([(500, 1000), (900, 1000)], 900),
        ([(500, 2000)], 500),
        ([(500, 2001)], 0),
    ],
)
def test_the_ram_cache_is_scanned_oldest_first_and_an_entry_must_win_in_both_ways(entries, reused):
    model = model_with(*(state(text(held, topic=1, shared=shared)) for shared, held in entries))
    assert model.start(query(text(1000)), SlotCache(), is_pinned=False).reused == reused


@pytest.mark.parametrize(("restored", "reused"), [(0, 1500), (1900, 0)])
def test_a_slot_goes_back_past_its_window_only_into_tokens_that_it_has_computed(restored, reused):
    model, cache = model_with(memory=memory.CHECKPOINTS, window_tokens=256), state(text(2000), restored_tokens=restored)
    assert model.start(query(text(1600, topic=1, shared=1500)), cache).reused == reused


def test_the_oldest_entries_make_room():
    entries = [state(text(size, topic=size)) for size in (300, 400, 500)]
    model, new = model_with(*entries, ram_bytes=1500 * TOKEN_BYTES), state(text(900))
    assert call(ServerModel.would_drop, model, new) == entries[:2]
    model.store(new)
    assert (sizes(model.ram), list(model.dropped)) == ([500, 900], entries[:2])


def test_a_swap_can_push_out_the_entry_that_it_would_have_loaded():
    model = model_with(state(text(900)), ram_bytes=1500 * TOKEN_BYTES)
    assert model.start(query(text(1000)), state(text(600, topic=1))).reused == 900
    assert model.start(query(text(1000)), state(text(601, topic=1))).reused == 0


@pytest.mark.parametrize("facts", [{"ram_bytes": 999 * TOKEN_BYTES}, {"has_ram_cache": False}])
def test_a_state_that_the_ram_cache_refuses_pushes_nothing_out(facts):
    model, new = model_with(state(text(300, topic=1)), **facts), state(text(1000))
    assert model.would_drop(new) == [new]
    model.store(new)
    assert sizes(model.ram) == [300]


@pytest.mark.parametrize(("checkpoints", "is_refused"), [((100, 200), False), ((100, 200, 300), True)])
def test_each_checkpoint_takes_room_in_the_ram_cache(checkpoints, is_refused):
    new = state(text(1000), checkpoints=checkpoints)
    assert model_with(state_bytes=(100, 0), ram_bytes=300).would_drop(new) == [new] * is_refused


@pytest.mark.parametrize(("first", "second"), [(500, 900), (900, 500)])
def test_a_state_that_another_contains_is_not_kept(first, second):
    model = model_with(state(text(first)))
    model.store(state(text(second)))
    assert (sizes(model.ram), list(model.dropped)) == ([900], [])


@pytest.mark.parametrize(
    ("facts", "shared", "reused"), [({}, 700, 700), (HYBRID, 700, 600), (HYBRID, 500, 0), (HYBRID, 1000, 1000)]
)
def test_a_model_with_checkpoints_rolls_back_to_the_last_one_that_is_shared(facts, shared, reused):
    held = state(text(1000), checkpoints=(600, 996))
    assert model_with(**facts).start(query(text(1200, topic=1, shared=shared)), held).reused == reused


def test_the_last_token_of_a_prompt_is_always_computed():
    assert model_with().start(query(text(1000)), state(text(1000))).reused == 999


@pytest.mark.parametrize(("reply_returns", "reused"), [(True, 1050), (False, 1000)])
def test_a_reply_is_reused_unless_its_client_changes_it(reply_returns, reused):
    held = state(text(1000), reply=50)
    held.prompt.reply_returns = reply_returns
    assert model_with().start(query(text(1100)), held).reused == reused


@pytest.mark.parametrize(
    ("facts", "checkpoints"),
    [
        (HYBRID, (100, 1484, 1950, 1996)),
        ({"memory": memory.USER_CHECKPOINTS}, (100, 1950)),
        ({"memory": memory.SPACED_CHECKPOINTS}, (1484, 1996)),
        (HYBRID | {"max_checkpoints": 0}, ()),
        ({}, ()),
    ],
)
def test_checkpoints_are_made_at_user_messages_and_at_the_last_two_batches(facts, checkpoints):
    assert model_with(**facts).checkpoints_after((), 0, query(text(2000), 100, 1950)) == checkpoints


def test_a_build_that_spaces_its_checkpoints_makes_none_close_behind_another():
    assert model_with(memory=memory.SPACED_CHECKPOINTS).checkpoints_after((996,), 1000, query(text(1050))) == (996,)


def test_a_rollback_drops_the_checkpoints_behind_it():
    held = state(text(1000), checkpoints=(600, 996))
    model_with(**HYBRID).compute(held, query(text(800, topic=1, shared=700)), 600, Ending.REPLY, 20)
    assert (held.checkpoints, held.held_tokens, held.tokens) == ((600, 796), 820, text(800, topic=1, shared=700))


@pytest.mark.parametrize(
    ("most", "step", "checkpoints"),
    [
        (32, 500, (100, 200, 700, 800, 1000, 1196)),
        (6, 500, (100, 700, 1000, 1196)),
        (5, 50, (200, 700, 800, 1000, 1196)),
    ],
)
def test_a_full_slot_thins_the_checkpoints_of_earlier_calls_and_then_drops_the_oldest(most, step, checkpoints):
    model = model_with(**HYBRID, max_checkpoints=most, checkpoint_step=step)
    assert model.checkpoints_after((100, 200, 700, 800), 1000, query(text(1200))) == checkpoints
