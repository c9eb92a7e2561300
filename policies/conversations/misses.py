"""Why a request prefilled tokens that an earlier one had already prefilled."""

from dataclasses import dataclass, replace

from policies.conversations.registry import Change, ChangeKind
from policies.views import Cause, Excerpt, Miss, Move

_SLACK_TOKENS = 16  # allows for a checkpoint's distance, and for thinking tags that the history lacks
_SMALL_ROLLBACK_TOKENS = 64
_BY_CHANGE = {
    ChangeKind.SYSTEM: Cause.SYSTEM_CHANGED,
    ChangeKind.TOOLS: Cause.TOOLS_CHANGED,
    ChangeKind.TOOL_ORDER: Cause.TOOLS_REORDERED,
    ChangeKind.EDITED: Cause.MESSAGE_EDITED,
}
_CHANGED_PROMPTS = (Cause.THOUGHTS_DROPPED, Cause.HISTORY_REWRITTEN, *_BY_CHANGE.values())


@dataclass(frozen=True, slots=True)
class Before:
    """How things stood for a conversation when its request reached a server."""

    prompt_tokens: int = 0  # the size of its previous request
    server_restarted: bool = False
    lora_changed: bool = False
    was_shifted: bool = False  # its previous reply ran past the end of the context
    open_miss: Miss | None = None  # the miss of a request that was cancelled during its prefill
    open_excerpt: Excerpt | None = None


@dataclass(frozen=True, slots=True)
class Circumstances:
    change: Change
    before: Before
    prompt_tokens: int
    reused_tokens: int
    prefill_seconds: float
    divergence: int | None  # where this prompt parts from the previous one, if both were rendered
    kept_slot: bool
    restore_failed: bool
    history_tokens: int = 0  # the prompt's tokens up to its last reply
    is_caching_off: bool = False
    rewinds_anywhere: bool = False
    # The move to blame, and how many more tokens the server alone would have reused.
    lost_by_proxy: tuple[Move, int] | None = None


def is_resumed(c: Circumstances) -> bool:
    return _is_new(c) and 0 < c.history_tokens <= c.reused_tokens + _SMALL_ROLLBACK_TOKENS and c.reused_tokens > 0


def explain(c: Circumstances) -> Miss | None:
    """Returns a request's cache miss, with its cause and its cost in tokens and seconds, or None if it had none.

    The proxy is named as the cause if its own actions lost at least half of those tokens.
    """
    lost = (c.prompt_tokens if _is_new(c) else min(c.before.prompt_tokens, c.prompt_tokens)) - c.reused_tokens
    slack = _SMALL_ROLLBACK_TOKENS if c.change.kind is ChangeKind.EXTENDED else _SLACK_TOKENS
    lost *= lost > slack and not is_resumed(c)
    token_s = c.prefill_seconds / max(1, c.prompt_tokens - c.reused_tokens)
    move, own = c.lost_by_proxy or (None, 0)
    if own > slack and not c.restore_failed and (_is_new(c) or 2 * own >= lost):
        return Miss(Cause.PROXY, None, c.reused_tokens, own, own * token_s, move)
    earlier = c.before.open_miss if c.change.kind is ChangeKind.EXTENDED and not c.restore_failed else None
    if earlier is not None and (lost or (earlier.tokens and earlier.cause in _CHANGED_PROMPTS)):
        return replace(earlier, tokens=max(lost, earlier.tokens), seconds=earlier.seconds + lost * token_s)
    if not lost:
        return None
    if (cause := _cause(c)) in _CHANGED_PROMPTS:
        at_token = c.reused_tokens if c.divergence is None and c.kept_slot and c.reused_tokens else c.divergence
        return Miss(cause, c.change.message, at_token, lost, lost * token_s)
    return Miss(cause, None, c.reused_tokens if c.divergence is None else c.divergence, lost, lost * token_s)


def _is_new(c: Circumstances) -> bool:
    return c.change.kind is ChangeKind.NEW or not c.before.prompt_tokens


def _cause(c: Circumstances) -> Cause:
    if c.restore_failed:
        return Cause.RESTORE_FAILED
    if _is_new(c):
        return Cause.NEW_CONVERSATION
    if c.is_caching_off and not c.reused_tokens:
        return Cause.CACHING_OFF
    if c.change.kind in _BY_CHANGE:
        return _BY_CHANGE[c.change.kind]
    if c.before.lora_changed:
        return Cause.LORA_CHANGED
    if c.before.was_shifted:
        return Cause.CONTEXT_SHIFTED
    drops_thoughts = c.change.may_drop_thoughts and c.change.has_thoughts
    if c.divergence is None:
        is_rewritten = (drops_thoughts or c.rewinds_anywhere) and c.kept_slot
    else:  # the rewrite is the cause if the slot was kept, or if it cost more tokens than losing the slot did
        rewritten = c.before.prompt_tokens - c.divergence
        is_rewritten = rewritten > _SLACK_TOKENS and (c.kept_slot or rewritten > c.divergence - c.reused_tokens)
    if is_rewritten:
        return Cause.THOUGHTS_DROPPED if drops_thoughts else Cause.HISTORY_REWRITTEN
    if c.before.server_restarted:
        return Cause.SERVER_RESTARTED
    return Cause.NO_CHECKPOINT if c.kept_slot and not c.rewinds_anywhere else Cause.EVICTED
