"""Why a request prefilled tokens that an earlier one had already prefilled."""

from dataclasses import dataclass

from policies.conversations.registry import Change, ChangeKind
from policies.views import Cause, Miss

_SLACK_TOKENS = 16  # a checkpoint's distance, and thinking tags that history lacks
_BY_CHANGE = {
    ChangeKind.SYSTEM: Cause.SYSTEM_CHANGED,
    ChangeKind.TOOLS: Cause.TOOLS_CHANGED,
    ChangeKind.TOOL_ORDER: Cause.TOOLS_REORDERED,
    ChangeKind.EDITED: Cause.MESSAGE_EDITED,
}


@dataclass(frozen=True, slots=True)
class Before:
    """How things stood for a conversation when its request reached a server."""

    prompt_tokens: int = 0  # of its previous request
    server_restarted: bool = False
    lora_changed: bool = False


@dataclass(frozen=True, slots=True)
class Circumstances:
    change: Change
    before: Before
    prompt_tokens: int
    reused_tokens: int
    prefill_seconds: float
    divergence: int | None  # where the two prompts part, if both were rendered
    kept_slot: bool
    restore_failed: bool


def explain(c: Circumstances) -> Miss | None:
    is_new = c.change.kind is ChangeKind.NEW or not c.before.prompt_tokens
    lost = (c.prompt_tokens if is_new else min(c.before.prompt_tokens, c.prompt_tokens)) - c.reused_tokens
    if lost <= _SLACK_TOKENS:
        return None
    cause = _cause(c, is_new)
    message = c.change.message if cause is Cause.THOUGHTS_DROPPED or cause in _BY_CHANGE.values() else None
    at_token = c.divergence if c.divergence is not None else c.reused_tokens
    return Miss(cause, message, at_token, lost, c.prefill_seconds * lost / (c.prompt_tokens - c.reused_tokens))


def _cause(c: Circumstances, is_new: bool) -> Cause:
    if c.restore_failed:
        return Cause.RESTORE_FAILED
    if is_new:
        return Cause.NEW_CONVERSATION
    if c.change.kind in _BY_CHANGE:
        return _BY_CHANGE[c.change.kind]
    if c.before.lora_changed:
        return Cause.LORA_CHANGED
    if c.before.server_restarted:
        return Cause.SERVER_RESTARTED
    diverges_early = c.divergence is None or c.divergence < c.before.prompt_tokens - _SLACK_TOKENS
    if c.change.may_drop_thoughts and diverges_early and (c.kept_slot or c.reused_tokens * 2 > (c.divergence or 0) > 0):
        return Cause.THOUGHTS_DROPPED
    return Cause.NO_CHECKPOINT if c.kept_slot else Cause.EVICTED
