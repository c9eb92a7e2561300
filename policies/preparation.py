"""How to warm a slot. Only the next step is chosen, since a sibling or a stream may arrive during any of them."""

from dataclasses import replace

from policies import trust
from policies.contents import Content, Ending
from policies.conversations import Role
from policies.costs import MIN_GAIN_TOKENS
from policies.prompts import CHARS_PER_TOKEN, CHECKPOINT_DISTANCE, CHECKPOINT_SPACING, Landmarks
from policies.save_points import save_points
from policies.snapshots import Match
from policies.state import ServerState
from policies.steps import Forward, Prefill, Probe, Restore, Save, Scrub, Step
from policies.tokens import Tokens, common_prefix
from policies.traits import Rewind
from policies.turns import MANY_MESSAGES, Lease, Reason, Turn

_UNPACED_CHUNK_TOKENS = 8192  # bounded, so that pacing can begin when a stream does
_MAX_UNPROTECTED_CHUNKS = 8
_NEAR_CHECKPOINT_TOKENS = 256


def needs_rendering(turn: Turn, state: ServerState) -> bool:
    """False for a warm turn, which is forwarded as it is."""
    traits, conversation = state.traits, turn.conversation
    if turn.prompt is None or turn.prompt.chat is None or conversation is None or turn.is_unaided or turn.width != 1:
        return False
    if traits.is_guarded:
        return True
    if traits.ignores_cache:
        return False
    if turn.change.new_messages >= MANY_MESSAGES or turn.must_recompute:
        return True
    if traits.clears_idle_slots:
        running = sum(lease.turn.size_tokens for lease in state.leases())
        return not turn.extends or (running > 0 and running + turn.size_tokens > traits.context_tokens / 2)
    own = state.slot_of(conversation)
    if own is None or own.content.prompt is None or not turn.extends:
        return True
    if own.content.ending is not Ending.REPLY or own.content.scope != turn.scope:
        return True
    new_tokens = turn.change.new_chars // CHARS_PER_TOKEN
    if new_tokens > _chunk_tokens(turn, state):
        return True
    if not turn.can_be_pinned and new_tokens > 3 * conversation.prompt_tokens:
        return True  # the server looks only at slots that hold a tenth of the prompt
    lacks_checkpoint = (
        own.content.checkpoint_before(conversation.prompt_tokens) + MIN_GAIN_TOKENS < conversation.prompt_tokens
    )
    may_roll_back_far = turn.change.may_drop_thoughts or (lacks_checkpoint and not conversation.reply_was_reused)
    may_need_snapshot = may_roll_back_far and traits.needs_checkpoints and traits.uses_snapshots
    return _needs_tail_checkpoint(turn, state) or may_need_snapshot


def pacing_would_cost_reuse(turn: Turn, content: Content, state: ServerState) -> bool:
    """Each chunk adds checkpoints, and they would push out the one that the next user turn goes back to."""
    tokens, landmarks = turn.tokens, turn.prompt.landmarks if turn.prompt else None
    if tokens is None or landmarks is None or not state.traits.needs_checkpoints:
        return False
    cut, position = landmarks.next_user_turn, state.reusable(turn, content)
    if cut + MIN_GAIN_TOKENS >= landmarks.tail or len(tokens) - position <= state.traits.ubatch:
        return False
    if cut >= position:
        return not state.traits.uses_snapshots
    return state.covered(turn, tokens[:cut]) + MIN_GAIN_TOKENS < min(cut, content.checkpoint_before(cut + 1) or cut)


def next_step(lease: Lease, state: ServerState, now: float) -> Step:
    """Also brings `lease.position` up to date."""
    turn, traits = lease.turn, state.traits
    if lease.slot is not None and turn.prompt is not None and not lease.prefills:
        if traits.may_keep_whole_window and traits.needs_probe and lease.may_probe:
            return Probe()  # it may well show that there is nothing to guard against
        # Without an erase, the next call goes uncached instead.
        if traits.can_save and not turn.is_unaided and not trust.may_build_on(lease.slot.content, turn, traits):
            return Scrub()
    tokens, landmarks = turn.tokens, turn.prompt.landmarks if turn.prompt else None
    if tokens is None or landmarks is None or turn.is_unaided or turn.width != 1 or traits.ignores_cache:
        return Forward()
    if len(tokens) >= traits.context_tokens:
        return Forward()  # for the server's own error
    if turn.must_recompute:
        return Prefill(landmarks.tail, checks_logits=True)
    if lease.slot is None or traits.picks_slots:
        return _unpinned_step(lease, landmarks, state)
    if traits.clears_idle_slots:  # any other request would undo a prefill, unless this one runs alone
        is_steered = turn.can_be_pinned or lease.prefills or landmarks.tail < MIN_GAIN_TOKENS
        return Forward() if is_steered else Prefill(landmarks.tail)

    content = lease.slot.content
    if not content.is_known and lease.reason is Reason.CLIENT and not traits.is_guarded:
        return Forward()
    lease.position = position = state.reusable(turn, content)
    if traits.needs_probe and lease.may_probe and position < MIN_GAIN_TOKENS and not lease.prefills:
        return Probe()
    if _may_be_shifted(lease, content, state) and not traits.is_guarded:
        return Forward()
    # If the new prompt repeats the previous reply, the slot is good up to that reply's end.
    has_previous_turn = content.ending is Ending.REPLY and content.conversation is turn.conversation and turn.extends
    may_keep_reply = has_previous_turn and common_prefix(content.known_tokens, tokens) == len(content.known_tokens)
    start = max(position, content.held_tokens) if may_keep_reply else position
    keeps_reply = may_keep_reply and turn.conversation is not None and turn.conversation.reply_was_reused
    match = state.best_snapshot(turn, tokens[:-1]) if lease.may_restore and not keeps_reply else None
    match = match if match and _allows_restore(match, state) else None
    if match and state.costs.restore_pays(match.snapshot.held_tokens, match.reusable_tokens - position, now):
        return Restore(match) if lease.has_just_scrubbed else Scrub()

    saves = save_points(lease, tokens, landmarks, state, now) if not content.is_approximate else {}
    if position in saves and content.ending is Ending.EXACT and len(content.tokens) == position and content.is_sound:
        return Save(saves[position])
    stops = [stop for stop in (*saves, *_stops(lease, tokens, landmarks, start, state)) if stop > start]
    if _needs_tail_checkpoint(turn, state) and landmarks.tail > position + CHECKPOINT_DISTANCE:
        stops.append(landmarks.tail)
    chunk = _safe_chunk_tokens(lease, content, landmarks, state)
    if len(tokens) - start > chunk and start < landmarks.tail:
        stops.append(min(start + chunk, landmarks.tail))
    if traits.distrusts_ram_cache and position >= MIN_GAIN_TOKENS and trust.longest_prompt(position) < len(tokens):
        stops.append(min(trust.longest_prompt(position), max(landmarks.tail, position + 1)))
    if not stops:
        return Forward()
    return replace(_prefill(min(stops), position, landmarks, lease, state), checks_logits=min(stops) in saves)


def _stops(lease: Lease, tokens: Tokens, landmarks: Landmarks, start: int, state: ServerState) -> list[int]:
    turn = lease.turn
    stops = []
    if _has_many_short_turns(turn, tokens, start, state):
        stops.append(_coalescing_end(landmarks, state))
    wants_checkpoints = _needs_tail_checkpoint(turn, state) or state.traits.uses_snapshots
    if wants_checkpoints and state.traits.needs_checkpoints and landmarks.last_user > start + _NEAR_CHECKPOINT_TOKENS:
        stops.append(landmarks.last_user)  # an edit of that message goes back to here
    if not turn.can_be_pinned:
        # The server takes the idle slot that shares most with the prompt, so this one has to.
        others = (slot.content.known_tokens for slot in state.table.slots if slot is not lease.slot)
        rival = max((common_prefix(other, tokens) for other in others), default=0)
        if lease.position <= max(rival, len(tokens) // 5):
            stops.append(landmarks.tail)
    return stops


def _prefill(end: int, position: int, landmarks: Landmarks, lease: Lease, state: ServerState) -> Prefill:
    """Asks for the checkpoints that the client's own request would have left in that stretch."""
    if not state.traits.needs_checkpoints:
        return Prefill(end)
    cuts = [landmarks.preamble, landmarks.last_user]
    if state.traits.rewind is Rewind.MARKS:
        cuts.append(landmarks.tail)
    marks = {min(cut, end - CHECKPOINT_DISTANCE) for cut in cuts if position < cut <= end}
    checkpoints = tuple(sorted(mark for mark in marks if mark > 0 and mark >= position))
    return Prefill(end, checkpoints, _may_hold(end, lease, state))


def _may_hold(end: int, lease: Lease, state: ServerState) -> bool:
    assert lease.turn.tokens is not None
    if not state.traits.may_abort_at_checkpoint:
        return False
    if lease.slot is None or state.traits.picks_slots:
        return end in state.prefill_ends or state.was_used_before or state.has_foreign_work
    content = lease.slot.content
    return not content.is_known or common_prefix(content.known_tokens, lease.turn.tokens) >= end


def _unpinned_step(lease: Lease, landmarks: Landmarks, state: ServerState) -> Step:
    """At most one prefill. The server may hold most of this prompt already, so it must not stop short of that."""
    turn = lease.turn
    assert turn.prompt is not None and turn.tokens is not None
    if lease.prefills or turn.change.keeps_later_messages:
        return Forward()
    has_history = turn.prompt.outline.has_history
    if state.traits.uses_snapshots and not has_history and landmarks.preamble >= MIN_GAIN_TOKENS:
        # This finds the slot, and siblings need the save.
        return replace(_prefill(landmarks.preamble, 0, landmarks, lease, state), checks_logits=True)
    is_alone = len(state.table.claims) == 1 and not state.queue
    is_long = turn.change.new_messages >= MANY_MESSAGES and _coalescing_end(landmarks, state) >= MIN_GAIN_TOKENS
    if is_alone and is_long and _has_many_short_turns(turn, turn.tokens, 0, state):
        return _prefill(_coalescing_end(landmarks, state), 0, landmarks, lease, state)
    return Forward()


def _coalescing_end(landmarks: Landmarks, state: ServerState) -> int:
    """The prefill's checkpoint must not keep the server from making the one at the prompt's end."""
    may_be_spaced = state.traits.rewind is None or state.traits.checkpoint_spacing
    return min(landmarks.last_message, landmarks.tail - CHECKPOINT_SPACING) if may_be_spaced else landmarks.last_message


def _has_many_short_turns(turn: Turn, tokens: Tokens, start: int, state: ServerState) -> bool:
    assert turn.prompt is not None
    messages = len(turn.prompt.outline.messages)
    uncached_messages = messages * (len(tokens) - start) // len(tokens)
    if turn.extends:
        uncached_messages = max(uncached_messages, turn.change.new_messages)
    is_short = 2 * CHECKPOINT_SPACING < len(tokens) - start < uncached_messages * state.traits.ubatch
    return uncached_messages >= MANY_MESSAGES and is_short


def _chunk_tokens(turn: Turn, state: ServerState) -> int:
    ubatch = state.traits.ubatch
    return ubatch if state.others_are_generating(turn) else max(1, _UNPACED_CHUNK_TOKENS // ubatch) * ubatch


def _safe_chunk_tokens(lease: Lease, content: Content, landmarks: Landmarks, state: ServerState) -> int:
    traits = state.traits
    if traits.clears_idle_slots is None and traits.slot_count > 1:
        return traits.context_tokens
    if pacing_would_cost_reuse(lease.turn, content, state):
        return traits.context_tokens
    chunk = _chunk_tokens(lease.turn, state)
    if traits.needs_checkpoints and not traits.uses_snapshots and lease.position >= landmarks.last_user > 0:
        return max(chunk, (landmarks.tail - landmarks.last_user) // _MAX_UNPROTECTED_CHUNKS)
    return chunk


def _needs_tail_checkpoint(turn: Turn, state: ServerState) -> bool:
    conversation, traits = turn.conversation, state.traits
    if conversation is None or conversation.role is Role.SIDE or traits.rewind in (Rewind.ANYWHERE, Rewind.NEVER, None):
        return False
    return traits.rewind is Rewind.MARKS or conversation.has_long_tail


def _may_be_shifted(lease: Lease, content: Content, state: ServerState) -> bool:
    """`--cache-reuse` shifts the part after an edit into place, and a prefix request would discard that part."""
    is_untouched = lease.reason is Reason.WARM and content.ending is Ending.REPLY
    return is_untouched and lease.turn.change.keeps_later_messages and state.traits.rewind in (Rewind.ANYWHERE, None)


def _allows_restore(match: Match, state: ServerState) -> bool:
    """A file with only the last window must not meet a request that the server places by itself."""
    snapshot = match.snapshot
    if state.traits.distrusts_ram_cache and snapshot.held_tokens > trust.longest_prompt(match.reusable_tokens):
        return False
    if not state.traits.may_lose_window or not trust.is_cut_to_window(snapshot, state.traits):
        return True
    leases = (lease for lease in state.leases() if not lease.is_over)
    is_exposed = any(trust.may_land_anywhere(lease.turn, lease.slot is not None) for lease in leases)
    return state.traits.needs_checkpoints and not is_exposed
