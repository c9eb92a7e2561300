"""Why a request prefilled tokens that an earlier one had already prefilled."""

from dataclasses import dataclass
from enum import StrEnum

from policies.conversations import Change, ChangeKind

_SLACK_TOKENS = 16  # a checkpoint's distance, and thinking tags that history lacks


class Cause(StrEnum):
    NEW_CONVERSATION = "new-conversation"
    EVICTED = "evicted"
    SYSTEM_CHANGED = "system-prompt-changed"
    TOOLS_CHANGED = "tools-changed"
    TOOLS_REORDERED = "tools-reordered"
    MESSAGE_EDITED = "message-edited"
    THOUGHTS_DROPPED = "thoughts-dropped"
    NO_CHECKPOINT = "no-checkpoint"
    RESTORE_FAILED = "restore-failed"
    SERVER_RESTARTED = "server-restarted"
    LORA_CHANGED = "lora-changed"


_BY_CHANGE = {
    ChangeKind.SYSTEM: Cause.SYSTEM_CHANGED,
    ChangeKind.TOOLS: Cause.TOOLS_CHANGED,
    ChangeKind.TOOL_ORDER: Cause.TOOLS_REORDERED,
    ChangeKind.EDITED: Cause.MESSAGE_EDITED,
}


@dataclass(frozen=True, slots=True)
class Circumstances:
    change: Change
    previous_tokens: int  # the length of the conversation's previous prompt
    prompt_tokens: int
    reused_tokens: int
    prefill_seconds: float
    divergence: int | None  # where the two prompts part, if both were rendered
    kept_slot: bool
    restore_failed: bool
    server_restarted: bool
    lora_changed: bool


@dataclass(frozen=True, slots=True)
class Miss:
    cause: Cause
    message: int | None
    at_token: int
    tokens: int
    seconds: float


def explain(c: Circumstances) -> Miss | None:
    is_new = c.change.kind is ChangeKind.NEW or not c.previous_tokens
    lost = (c.prompt_tokens if is_new else min(c.previous_tokens, c.prompt_tokens)) - c.reused_tokens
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
    if c.lora_changed:
        return Cause.LORA_CHANGED
    if c.server_restarted:
        return Cause.SERVER_RESTARTED
    diverges_early = c.divergence is None or c.divergence < c.previous_tokens - _SLACK_TOKENS
    if c.change.may_drop_thoughts and diverges_early and (c.kept_slot or c.reused_tokens * 2 > (c.divergence or 0) > 0):
        return Cause.THOUGHTS_DROPPED
    return Cause.NO_CHECKPOINT if c.kept_slot else Cause.EVICTED
