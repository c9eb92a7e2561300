import math

import pytest

from policies.cache.slot_cache import Depth, SlotCache
from policies.calls import Erase, Failed, Failure, Forward, Prefill, Restore, Save
from policies.conversations.registry import Change, ChangeKind
from policies.planning import gate
from policies.planning.rules import ERASE, OVERWRITE, SWAP
from policies.prompts.profiles import Hints
from policies.state.jobs import Bill, Saving
from policies.state.steps import Purpose, Step
from policies.views import Move, Party, Verdict
from tests.unit.rules.build import (
    GUARDED,
    HYBRID,
    NOW,
    ask,
    attempt_at,
    bill,
    call,
    conversation,
    guessing,
    job_for,
    keep_alone,
    made,
    prompt,
    saving,
    server_with,
    spare,
    state,
    step_back,
    store,
    text,
    unknown,
)

RESTORE = Step(Purpose.RESTORE, Restore("file"), 3000)
SAVE = Step(Purpose.SAVE, Save(), 1000)


def allows(step, attempt, server):
    return call(gate.allows, [step], attempt, server)


def allows_prefill(purpose, end, attempt, server):
    return allows(Step(purpose, Prefill(attempt.job.tokens, end)), attempt, server)


def test_a_refused_plan_gives_way_to_the_next_rule_and_a_job_without_a_rule_is_done():
    server = server_with(state(text(1000)))
    attempt, erase, swap = attempt_at(server, text(1100)), lambda *_: [SWAP, ERASE], lambda *_: [SWAP]
    assert ask(gate.decide, [lambda *_: None, lambda *_: [], erase, swap], attempt, server) == "swap"
    assert ask(gate.decide, [erase], attempt, server) is Verdict.DONE


@pytest.mark.parametrize("purpose", [Purpose.PREFILL, Purpose.CHUNK, Purpose.ASK])
def test_a_prefill_must_be_a_prefix_of_the_request_that_ends_beyond_what_the_slot_shares(purpose):
    server = server_with(state(text(1000)))
    attempt = attempt_at(server, text(2000))
    assert allows_prefill(purpose, 1500, attempt, server)
    assert not allows_prefill(purpose, 900, attempt, server)
    assert not allows_prefill(purpose, 2000, attempt, server)
    assert not allows(Step(purpose, Prefill(text(2000, topic=1), 1500)), attempt, server)


@pytest.mark.parametrize("was_used_before", [False, True])
def test_no_prefill_goes_without_a_pin_to_a_server_whose_caches_are_not_known(was_used_before):
    server = server_with()
    server.was_used_before = was_used_before
    assert allows_prefill(Purpose.PREFILL, 500, attempt_at(server, text(1000), slot=None), server) != was_used_before


@pytest.mark.parametrize(("max_checkpoints", "is_allowed"), [(32, True), (4, False)])
def test_the_checkpoints_of_a_prefill_must_fit_the_slot(max_checkpoints, is_allowed):
    server = server_with(state(text(1000), checkpoints=(484, 996)), **HYBRID, max_checkpoints=max_checkpoints)
    assert allows_prefill(Purpose.PREFILL, 3000, attempt_at(server, text(5000)), server) == is_allowed


@pytest.mark.parametrize(("ram_bytes", "is_allowed"), [(1000, True), (500, False)])
def test_the_checkpoints_of_a_prefill_must_push_nothing_out_of_the_ram_cache(ram_bytes, is_allowed):
    server = server_with(ram=[state(text(500, topic=1))], **HYBRID, state_bytes=(100, 0), ram_bytes=ram_bytes)
    attempt = attempt_at(server, prompt(text(5000), preamble=0, last_user=0))
    assert allows_prefill(Purpose.PREFILL, 3000, attempt, server) == is_allowed


def test_a_lone_request_gets_no_prefill_whose_call_it_cannot_afford():
    server = server_with()
    attempt = attempt_at(server, text(2000))
    bill(server, attempt.job)
    assert allows_prefill(Purpose.PREFILL, 1500, attempt, server)
    server.costs.observe_prefill(100, 2.0)
    assert not allows_prefill(Purpose.PREFILL, 1500, attempt, server)
    job_for(server, text(500, topic=1))
    assert allows_prefill(Purpose.PREFILL, 1500, attempt, server)


@pytest.mark.parametrize(
    ("shared", "may_be_continued", "is_allowed"), [(950, False, True), (500, False, False), (950, True, False)]
)
def test_a_bet_risks_only_what_follows_the_last_user_message_of_a_finished_reply(shared, may_be_continued, is_allowed):
    server = server_with(last := state(text(1000), reply=50, may_be_continued=may_be_continued))
    attempt = guessing(server, text(1200, topic=1, shared=shared), after=last)
    assert allows_prefill(Purpose.AHEAD, 1196, attempt, server) == is_allowed


def test_a_bet_may_overwrite_a_stopped_reply_that_its_client_never_continues():
    server = server_with(last := state(text(1000), reply=50, may_be_continued=True))
    assert allows_prefill(Purpose.AHEAD, 1196, guessing(server, text(1200), after=last, follows_a_stop=True), server)


@pytest.mark.parametrize(
    ("facts", "is_allowed"),
    [
        ({"flags": ""}, True),
        ({}, False),
        ({"flags": "--cache-ram 0", "pins_use_ram_cache": False}, False),
        ({"flags": "--cache-ram 2"}, True),
        ({"flags": "--cache-ram 1", "speculates": True}, False),
        ({"flags": "--sleep-idle-seconds 600"}, False),
    ],
)
def test_a_second_prompt_takes_a_conversations_slot_only_if_that_is_known_to_come_back(facts, is_allowed):
    server = server_with(state(text(1000)), **facts)
    assert allows(Step(Purpose.SWAP, OVERWRITE), guessing(server, text(900), aside="mode"), server) == is_allowed


@pytest.mark.parametrize(("turns", "is_allowed"), [(1, True), (20, False)])
def test_a_conversation_is_parked_only_if_it_fits_with_every_checkpoint_that_it_may_have(turns, is_allowed):
    cache = state(text(1000), conversation=conversation(turns=turns), checkpoints=(996,))
    server = server_with(cache, flags="--cache-ram 10", state_bytes=(2**20, 1000), **HYBRID)
    assert gate.may_park(cache, Party(), server) == is_allowed


def test_second_prompts_step_back_by_themselves():
    server = server_with()
    step_back(server, Move.ASIDE)
    attempt = guessing(server, text(900), aside="mode")
    assert not allows_prefill(Purpose.AHEAD, 896, attempt, server)
    attempt.job.forecast.aside = ""
    assert allows_prefill(Purpose.AHEAD, 896, attempt, server)


@pytest.mark.parametrize(("held", "is_allowed"), [(spare, True), (state, False)])
def test_a_bet_overwrites_no_other_live_conversation(held, is_allowed):
    server = server_with(held(text(1000, topic=1)))
    assert allows_prefill(Purpose.AHEAD, 1196, guessing(server, text(1200)), server) == is_allowed


@pytest.mark.parametrize(("facts", "is_allowed"), [({}, True), ({"pins_use_ram_cache": None}, False), (GUARDED, False)])
def test_a_swap_needs_a_ram_cache_that_is_known_to_work(facts, is_allowed):
    server = server_with(state(text(1000)), **facts)
    assert allows(Step(Purpose.SWAP, OVERWRITE), attempt_at(server, text(1100)), server) == is_allowed


@pytest.mark.parametrize(
    ("end", "how", "is_allowed"),
    [
        (997, Saving(Depth.TAIL, is_awaited=False), True),
        (990, Saving(Depth.FULLY), False),
        (601, Saving(Depth.TAIL, is_awaited=False), False),
        (601, Saving(Depth.FULLY), True),
        (601, Saving(Depth.FULLY, floor_tokens=700), False),
    ],
)
def test_a_rewind_goes_to_a_known_checkpoint_and_far_only_in_a_slot_that_is_given_up(end, how, is_allowed):
    server = server_with(held := state(text(1000), reply=10, checkpoints=(600, 996)), **HYBRID)
    assert allows_prefill(Purpose.REWIND, end, saving(server, held, how), server) == is_allowed


@pytest.mark.parametrize(
    ("is_approximate", "save_s", "is_allowed"), [(False, 0.01, True), (True, 0.01, False), (False, 5.0, False)]
)
def test_a_save_needs_an_exact_state_and_a_request_that_can_afford_it(is_approximate, save_s, is_allowed):
    server = server_with(held := state(text(1000), is_approximate=is_approximate))
    keep_alone(server, held)
    attempt = attempt_at(server, text(2000))
    bill(server, attempt.job)
    server.costs.save.observe(1000, save_s, NOW)
    assert allows(SAVE, attempt, server) == is_allowed


@pytest.mark.parametrize(
    ("reply", "is_awaited", "is_allowed"), [(10, False, True), (500, False, False), (500, True, True)]
)
def test_a_reference_discards_a_long_reply_only_in_a_slot_that_is_given_up(reply, is_awaited, is_allowed):
    server = server_with(held := state(text(1000), reply=reply))
    attempt = saving(server, held, Saving(Depth.TAIL, is_awaited=is_awaited))
    assert allows_prefill(Purpose.REFERENCE, 997, attempt, server) == is_allowed


@pytest.mark.parametrize(
    ("held", "is_allowed"), [(SlotCache(), True), (spare(text(2000)), True), (spare(text(3000)), False)]
)
def test_a_restore_needs_a_slot_that_holds_less_than_the_file(held, is_allowed):
    server = server_with(held)
    assert allows(RESTORE, attempt_at(server, text(3100)), server) == is_allowed


def test_a_restore_over_the_unknown_state_of_a_conversation_waits_until_that_has_reused_too_little():
    server = server_with(held := unknown(3000, conversation=conversation()))
    attempt = attempt_at(server, text(3100), after=held)
    assert not allows(RESTORE, attempt, server)
    made(attempt, Purpose.ASK, Prefill(attempt.job.tokens, 3096), Failed(Failure.TOO_LITTLE_REUSE))
    assert allows(RESTORE, attempt, server)


def test_a_live_state_is_erased_only_once_it_is_in_a_file():
    server = server_with(state(text(1000, topic=1)))
    attempt = attempt_at(server, text(1000))
    assert not allows(Step(Purpose.ERASE, Erase()), attempt, server)
    store(server, text(1000, topic=1))
    assert allows(ERASE, attempt, server)


def test_a_spare_state_is_erased_unless_the_server_alone_would_have_it():
    server = server_with(held := spare(text(1000, topic=1)))
    attempt = attempt_at(server, text(1000))
    assert allows(ERASE, attempt, server)
    keep_alone(server, held)
    assert not allows(ERASE, attempt, server)


def test_a_pin_needs_a_slot_that_is_known_to_be_idle():
    server = server_with()
    job, slot = job_for(server, text(1000)), server.table.slots[0]
    assert call(gate.may_pin, job, slot, server)
    slot.unsure_from = NOW
    assert not call(gate.may_pin, job, slot, server)


def test_only_its_next_turn_or_a_request_with_company_is_pinned_over_what_the_server_alone_would_keep():
    server = server_with(held := state(text(1000)))
    keep_alone(server, held)
    other, slot = job_for(server, text(1000, topic=1)), server.table.slots[0]
    assert not call(gate.may_pin, other, slot, server)
    server.dismiss(other)
    assert call(gate.may_pin, job_for(server, text(1100), after=held), slot, server)
    assert call(gate.may_pin, job_for(server, text(1000, topic=1)), slot, server)


@pytest.mark.parametrize("is_side", [False, True])
def test_a_long_side_request_is_no_company_while_it_runs_or_afterwards(is_side):
    server, change = server_with(), Change(ChangeKind.NEW, new_chars=20_000)
    job = job_for(server, text(1000))
    other = job_for(server, text(6000, topic=1), change=change, hints=Hints(is_side=is_side, is_known_client=True))
    assert server.has_company(job) != is_side
    server.dismiss(other)
    assert server.has_company(job) != is_side


@pytest.mark.parametrize(
    ("shares_pool", "flags", "is_kept"), [(True, "", False), (False, "", True), (True, "--no-cache-idle-slots", True)]
)
def test_beside_a_lone_request_an_idle_slot_stays_only_if_the_server_alone_would_keep_it(shares_pool, flags, is_kept):
    server = server_with(held := state(text(20_000, topic=1)), shares_pool=shares_pool, flags=flags)
    keep_alone(server, held)
    assert call(gate.may_keep_idle, server.table.slots[0], job_for(server, text(5000)), 5000, server) == is_kept


@pytest.mark.parametrize(("swap_s", "is_kept"), [(0.1, False), (5.0, True)])
def test_with_company_an_idle_slot_stays_if_its_swaps_would_cost_more_than_its_cells(swap_s, is_kept):
    server = server_with(state(text(20_000, topic=1)), shares_pool=True, flags="")
    server.costs.swap.observe(20_000, swap_s, NOW)
    job, _ = job_for(server, text(5000)), job_for(server, text(500, topic=2))
    assert call(gate.may_keep_idle, server.table.slots[0], job, 5000, server) == is_kept


def test_with_company_an_agent_keeps_its_slot_while_its_tool_runs():
    agent = conversation(awaits_tool_result=True)
    server = server_with(state(text(20_000, topic=1), conversation=agent), shares_pool=True, flags="")
    job, _, slot = job_for(server, text(5000)), job_for(server, text(500, topic=2)), server.table.slots[0]
    slot.used_at = NOW - 31
    assert not call(gate.may_keep_idle, slot, job, 5000, server)
    slot.used_at = NOW - 1
    assert call(gate.may_keep_idle, slot, job, 5000, server)
    step_back(server, Move.KEEP)
    assert not call(gate.may_keep_idle, slot, job, 5000, server)


def test_a_hold_needs_another_request_a_deadline_and_the_consent_of_the_ledger():
    server = server_with()
    job = job_for(server, text(1000), bill=Bill(came_alone=True))
    assert call(gate.hold_until, job, NOW + 1, server) == -math.inf
    job_for(server, text(1000, topic=1))
    assert call(gate.hold_until, job, NOW + 1, server) == NOW + 1
    assert call(gate.hold_until, job, math.inf, server) == -math.inf
    step_back(server, Move.HOLD)
    assert call(gate.hold_until, job, NOW + 1, server) == -math.inf


@pytest.mark.parametrize(
    ("purpose", "move"),
    [
        (Purpose.PREFILL, Move.EXTEND),
        (Purpose.CHUNK, Move.PACE),
        (Purpose.ASK, Move.RESTORE),
        (Purpose.RESTORE, Move.RESTORE),
        (Purpose.SAVE, Move.SAVE),
    ],
)
def test_a_step_is_refused_while_its_own_move_has_stepped_back(purpose, move):
    server = server_with()
    attempt = attempt_at(server, text(4000))
    step = {Purpose.RESTORE: RESTORE, Purpose.SAVE: SAVE}.get(purpose, Step(purpose, Prefill(attempt.job.tokens, 500)))
    for other in set(Move) - {move}:
        step_back(server, other)
    assert allows(step, attempt, server)
    step_back(server, move)
    assert not allows(step, attempt, server)
    assert allows(Step(Purpose.FORWARD, Forward()), attempt, server)


def test_each_step_of_work_ahead_is_a_bet():
    server = server_with()
    attempt = guessing(server, text(4000))
    assert allows(RESTORE, attempt, server)
    step_back(server, Move.BET)
    assert not allows(RESTORE, attempt, server)
    assert not allows_prefill(Purpose.AHEAD, 3996, attempt, server)


@pytest.mark.parametrize(
    ("move", "is_open"), [(Move.PIN, True), (Move.EXTEND, True), (Move.BET, False), (Move.PACE, False)]
)
def test_the_ledger_cannot_close_a_move_that_a_guard_needs(move, is_open):
    server = server_with(**GUARDED)
    step_back(server, move)
    assert call(gate.is_open, move, job_for(server, text(1000)), server) == is_open


def test_the_ledger_cannot_close_the_saves_at_a_stop():
    server = server_with(held := state(text(1000)))
    step_back(server, Move.SAVE)
    server.is_shutting_down = True
    assert allows(SAVE, saving(server, held, Saving(Depth.TAIL)), server)


def test_under_a_guard_a_prefill_may_end_within_what_the_slot_shares():
    server = server_with(state(text(1000)), **GUARDED)
    assert allows_prefill(Purpose.PREFILL, 900, attempt_at(server, text(1500)), server)


@pytest.mark.parametrize(("ram_bytes", "is_kept"), [(2**30, True), (1, False)])
def test_an_idle_slot_stays_where_only_the_server_could_have_moved_it_to_the_ram_cache(ram_bytes, is_kept):
    facts = {"shares_pool": True, "pins_use_ram_cache": False, "ram_bytes": ram_bytes}
    server = server_with(state(text(20_000, topic=1)), flags="", **facts)
    assert call(gate.may_keep_idle, server.table.slots[0], job_for(server, text(5000)), 5000, server) == is_kept
