"""What each finished step says about its slot and about the server. Nothing here costs the server a token."""

from policies import pool, trust
from policies.contents import Content, Ending, Parked
from policies.costs import MIN_GAIN_TOKENS
from policies.slots import Slot
from policies.snapshots import Kind, Match
from policies.state import ServerState
from policies.steps import Prefill
from policies.tokens import Tokens, common_prefix
from policies.traits import Rewind
from policies.turns import Lease, Outcome, Reason

_FAR_BACK_TOKENS = 80  # more than any build's distance between a prompt's end and its last checkpoint


def observe_launch(slot: Slot | None, state: ServerState) -> None:
    """A request has started in this slot."""
    if state.traits.clears_idle_slots is False:
        return
    for other in state.table.free_slots():
        if other is not slot and other.content.held_tokens:
            other.content.idle_during_launch = True
            if state.traits.clears_idle_slots:
                state.replace(other, Content())


def observe_landing(lease: Lease, state: ServerState) -> None:
    was_refused = lease.is_over and lease.outcome is None and not lease.prefills
    if lease.was_forwarded and lease.slot is not None and state.traits.is_guarded:
        content = lease.slot.content
        is_safe = trust.may_answer_from(content, lease.turn, state.traits)
        lease.is_vouched_for = is_safe and not (content.is_empty and state.traits.distrusts_ram_cache)
    if lease.slot is not None and not was_refused:
        state.seat(lease.turn, lease.slot)
        observe_launch(lease.slot, state)


def observe_prefill(slot: Slot, tokens: Tokens, step: Prefill, reused: int, state: ServerState) -> None:
    checkpoints = state.traits.checkpoints_left(slot.content.checkpoints, reused, step.end)
    if state.traits.rewind is Rewind.MARKS:
        checkpoints = list(step.checkpoints_at[-1:])
    pool.observe_survival(slot, reused, state)
    _observe_source(slot.content, tokens, reused, state)
    slot.content.advance(tokens[: step.end], Ending.EXACT, step.end, reused, checkpoints)


def _observe_source(content: Content, tokens: "Tokens | None", reused: int, state: ServerState) -> None:
    """Call before the content is updated. Reuse that the slot cannot explain came from somewhere else."""
    known = content.known_tokens
    shared = common_prefix(known, tokens) if tokens is not None else len(known)
    own = content.held_tokens if shared == len(known) and content.is_known else shared
    content.is_approximate |= reused > own and state.has_shifted
    content.observe_reuse(reused)


def observe_restore(lease: Lease, match: Match, state: ServerState, now: float) -> None:
    assert lease.slot is not None
    snapshot, conversation = match.snapshot, lease.turn.conversation
    is_exact = snapshot.held_tokens == len(snapshot.tokens)
    lacks_window = state.traits.may_lose_window and trust.is_cut_to_window(snapshot, state.traits)
    content = Content(
        scope=lease.turn.scope,
        tokens=snapshot.tokens,
        ending=Ending.EXACT if is_exact else Ending.REPLY,
        held_tokens=snapshot.held_tokens,
        was_restored=True,
        window_floor=snapshot.held_tokens if lacks_window else 0,
    )
    state.replace(lease.slot, content)
    lease.restored_tokens = match.reusable_tokens
    lease.restore_was_whole = match.reusable_tokens == snapshot.held_tokens
    snapshot.used_at = now
    if conversation is not None and snapshot.kind is Kind.CONVERSATION and snapshot.conversation_id is None:
        snapshot.conversation_id = conversation.id  # stored by an earlier run
    if conversation is None or snapshot.conversation_id != conversation.id:
        snapshot.kind = Kind.SHARED


def judge_restore(lease: Lease, reused: int, state: ServerState) -> bool | None:
    """Whether the restore before this call paid; None if there was none. The restore's own reply cannot tell."""
    expected, lease.restored_tokens = lease.restored_tokens, None
    if expected is None:
        return None
    if reused * 2 >= expected:
        state.traits.useless_restores = 0
        return True
    if pool.is_overfull(state) and state.traits.shares_pool is not False:
        return False  # it may have been purged since
    if lease.restore_was_whole or state.traits.rewind is not Rewind.ANYWHERE:
        state.traits.useless_restores += 1
    else:
        state.traits.rewind = Rewind.CHECKPOINTS  # a sliding window is longer than the probe
    return False


def observe_answer(lease: Lease, state: ServerState, now: float) -> None:
    """The lease is over: answered, failed or abandoned."""
    turn, slot, outcome = lease.turn, lease.slot, lease.outcome
    conversation = turn.conversation
    is_trusted = _is_trusted(lease, state)
    if outcome is None:
        if not is_trusted and slot is None:  # refused, but the server may have swapped any slot for it first
            for other in state.table.free_slots():
                state.replace(other, Content(is_known=False))
        if slot is not None and (lease.has_failed or not is_trusted):
            state.replace(slot, Content(is_known=False))
        return
    if conversation is None or turn.prompt is None:
        if slot is not None:
            state.replace(slot, Content(is_known=False))
        return
    if outcome.prompt_tokens is not None and outcome.reused_tokens is not None:
        _learn_traits(lease, outcome.reused_tokens, state)
        _learn_costs(lease, outcome, outcome.prompt_tokens - outcome.reused_tokens, state)
    size = outcome.prompt_tokens or turn.size_tokens
    conversation.prompt_tokens, conversation.may_be_in_ram_cache = size, False
    conversation.sent = turn.prompt.outline
    if slot is None:
        return
    if not lease.landed_as_expected or not is_trusted:
        state.unseat(slot)
        state.replace(slot, Content(is_known=False))
        return
    content = slot.content
    reused = outcome.reused_tokens if outcome.reused_tokens is not None else lease.position
    pool.observe_survival(slot, reused, state)
    if turn.tokens is not None and turn.change.keeps_later_messages and not lease.prefills:
        is_shifted = reused > common_prefix(content.known_tokens, turn.tokens) + MIN_GAIN_TOKENS
        content.is_approximate |= is_shifted
        state.has_shifted |= is_shifted and lease.reason is Reason.WARM and state.traits.rewind is Rewind.ANYWHERE
    if outcome.reused_tokens is not None:
        _observe_source(content, turn.tokens, reused, state)
    is_whole = outcome.prompt_tokens is not None or lease.has_first_token
    checkpoints = state.traits.checkpoints_left(content.checkpoints, reused, size) if outcome.prompt_tokens else []
    known = turn.tokens if turn.tokens is not None else content.known_tokens[:reused]
    held = size + max(0, outcome.reply_tokens - 1)
    ending = Ending.REPLY if is_whole else Ending.CUT_SHORT
    content.advance(known, ending, held, reused, checkpoints)
    content.prompt, content.scope, content.parked = turn.prompt, turn.scope, Parked.NO
    content.is_sound, content.had_company = outcome.is_sound, lease.had_company
    if outcome.prompt_tokens is not None:
        pool.take_census(slot, state)


def _is_trusted(lease: Lease, state: ServerState) -> bool:
    """Whether the state that the client's own request left behind is known to be right."""
    traits, outcome = state.traits, lease.outcome
    if not lease.was_forwarded or lease.is_vouched_for or (outcome is not None and outcome.reused_tokens == 0):
        return True
    return not traits.is_guarded


def _learn_costs(lease: Lease, outcome: Outcome, prefilled: int, state: ServerState) -> None:
    if outcome.prefill_seconds is not None:
        state.costs.observe_prefill(prefilled, outcome.prefill_seconds)
    if outcome.reply_seconds is not None:
        state.costs.observe_turn((outcome.prefill_seconds or 0) + outcome.reply_seconds)
        restored = lease.slot is not None and lease.slot.content.was_restored
        state.costs.observe_reply(outcome.reply_tokens, outcome.reply_seconds, outcome.accepted_drafts, restored)


def _learn_traits(lease: Lease, reused: int, state: ServerState) -> None:
    turn, traits, conversation = lease.turn, state.traits, lease.turn.conversation
    assert conversation is not None
    previous = conversation.prompt_tokens
    was_warmed = lease.prefills and lease.position >= MIN_GAIN_TOKENS and lease.reason is not Reason.SERVER
    if was_warmed and turn.can_be_pinned and not pool.is_overfull(state):
        traits.wasted_prefills = 0 if reused else traits.wasted_prefills + 1
    if not turn.extends or lease.prefills or not previous or lease.slot is None or lease.slot_is_a_guess:
        return
    content = lease.slot.content
    is_in_own_slot = lease.slot.id == lease.own_slot_id
    if is_in_own_slot and content.ending is Ending.REPLY and not content.was_restored:
        conversation.reply_was_reused = reused > previous
    if lease.reason is Reason.SERVER and lease.own_slot_id is not None and traits.clears_idle_slots is None:
        # Had its slot been kept, the server would have picked it. The least recently used one it picks either way.
        if not is_in_own_slot and reused * 5 > turn.size_tokens and reused * 2 > previous:
            traits.clears_idle_slots = traits.shares_pool = True
        elif is_in_own_slot and reused * 2 > previous and not lease.own_slot_was_oldest:
            traits.clears_idle_slots = False
    elif lease.reason is Reason.SERVER and conversation.may_be_in_ram_cache and traits.clears_idle_slots is False:
        traits.has_ram_cache = traits.has_ram_cache or reused * 5 > previous * 4
    elif lease.reason is Reason.WARM and content.ending is Ending.REPLY and not turn.change.may_drop_thoughts:
        went_back_far = 0 < reused < previous - _FAR_BACK_TOKENS
        if went_back_far and turn.tokens is None and traits.rewind in (None, Rewind.ANYWHERE):
            traits.rewind = Rewind.MARKS
