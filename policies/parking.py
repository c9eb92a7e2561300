"""Saving a conversation that is idle in its slot, so that its next turn can start from a file."""

from policies.contents import Content, Ending, Parked
from policies.costs import MIN_GAIN_TOKENS
from policies.placement import is_live
from policies.prompts import Landmarks
from policies.snapshots import Kind
from policies.state import ServerState
from policies.steps import Prefill, Save, Step
from policies.tokens import Tokens
from policies.traits import Rewind

_QUIET_MIN_TOKENS = 128
_QUIET_S = 1.0
_LONG_QUIET_S = 60.0
_QUIET_USES = 0.1  # most quiet saves are never restored


def is_worth_parking(content: Content, depth: Parked, state: ServerState, now: float) -> bool:
    """A first guess, before the prompt is rendered."""
    if content.parked >= depth or content.is_approximate or not state.traits.uses_snapshots:
        return False
    if content.prompt is None or content.prompt.chat is None or state.traits.rewind is Rewind.NEVER:
        return False
    return state.costs.save_pays(content.held_tokens, content.held_tokens, now)


def quiet_parking_delay(content: Content, state: ServerState, now: float) -> float | None:
    """How long the server must have been idle before this slot is saved; None for never."""
    conversation = content.conversation
    if conversation is None or not is_live(content) or not is_worth_parking(content, Parked.TAIL, state, now):
        return None
    unsaved = conversation.prompt_tokens - _covered(content, content.known_tokens, state)
    if unsaved < _QUIET_MIN_TOKENS or content.ending is not Ending.REPLY:
        return None
    # A model with checkpoints must rewind to be saved, which gives up a reply that the next turn might have reused.
    reply_tokens = content.held_tokens - conversation.prompt_tokens
    loses_reply = conversation.reply_was_reused is not False and reply_tokens > max(MIN_GAIN_TOKENS, unsaved / 50)
    is_cheap = state.costs.save_pays(content.held_tokens, unsaved, now, _QUIET_USES)
    if not is_cheap or (state.traits.needs_checkpoints and loses_reply):
        return _LONG_QUIET_S
    return max(_QUIET_S, 2 * state.costs.save.seconds(content.held_tokens, now))


def cuts_to_keep(landmarks: Landmarks, state: ServerState) -> list[int]:
    """Where the next turn may part from this prompt, last first."""
    if not state.traits.needs_checkpoints:
        return [landmarks.tail]
    return sorted({landmarks.tail, landmarks.next_user_turn, landmarks.last_user}, reverse=True)


def parking_plan(content: Content, depth: Parked, state: ServerState, now: float) -> list[Step]:
    """Needs the slot's prompt rendered. A file has no checkpoints, so most models must be saved at the very cut."""
    assert content.prompt is not None and content.prompt.tokens is not None and content.prompt.landmarks is not None
    tokens, landmarks = content.prompt.tokens, content.prompt.landmarks
    cuts = cuts_to_keep(landmarks, state)
    plan: list[Step] = []
    held = len(content.known_tokens)
    for cut in cuts if depth is Parked.FULLY else cuts[:1]:
        end = min(cut, held)
        is_there = not plan and content.is_sound and (content.ending is Ending.EXACT and end == held)
        if not state.traits.needs_checkpoints:
            is_there = content.is_sound
        elif not is_there:
            end = content.checkpoint_before(end) + 1  # what follows can as well be prefilled after a restore
        gain = end - _covered(content, tokens[:cut], state)
        if (not plan or end + MIN_GAIN_TOKENS <= held) and state.costs.save_pays(end, gain, now):
            rewind = [] if is_there else [Prefill(end, (), state.traits.may_abort_at_checkpoint, checks_logits=True)]
            plan += [*rewind, Save(Kind.CONVERSATION)]
            held = end
    return plan


def _covered(content: Content, tokens: Tokens, state: ServerState) -> int:
    assert content.scope is not None
    scope = content.scope.within(state.traits.namespace)
    return state.catalog.covered(scope, tokens, not state.traits.needs_checkpoints)
