"""Gathers what `policies.misses` needs to name the cause of a request's cache miss."""

from policies.conversations import ChangeKind
from policies.misses import Circumstances, explain
from policies.prompts import Prompt
from policies.tokens import common_prefix
from policies.turns import Turn
from proxy.station import Station
from proxy.trace import Trace

_EXCERPT_TOKENS = 16


class Explainer:
    def __init__(self, turn: Turn, trace: Trace) -> None:
        self._turn, self._trace = turn, trace
        self._previous: Prompt | None = None
        self._previous_tokens = 0
        self._server_restarted = self._lora_changed = False
        self._divergence: int | None = None
        self._excerpt: dict[str, str] | None = None

    def before(self, station: Station) -> None:
        conversation = self._turn.conversation
        if conversation is None:
            return
        own = station.state.slot_of(conversation)
        self._previous = own.content.prompt if own else None
        self._previous_tokens = conversation.prompt_tokens
        self._server_restarted = conversation.epoch not in (None, station.connection.epoch)
        self._lora_changed = own is not None and own.content.scope not in (None, self._turn.scope)

    async def render_previous(self, station: Station) -> None:
        """The planner needs it too, to know how much of the slot is still good."""
        previous, tokens, connection = self._previous, self._turn.tokens, station.connection
        if previous is None or tokens is None:
            return
        await connection.renderer.fill(previous, with_landmarks=False)
        if previous.tokens is None:
            return
        self._divergence = at = common_prefix(previous.tokens, tokens)
        is_changed = self._turn.change.kind is not ChangeKind.EXTENDED or self._turn.change.may_drop_thoughts
        if connection.settings.show_prompt_text and is_changed:
            parts = {
                "before": tokens[max(0, at - _EXCERPT_TOKENS) : at],
                "was": previous.tokens[at : at + _EXCERPT_TOKENS],
                "now": tokens[at : at + _EXCERPT_TOKENS],
            }
            self._excerpt = {name: await connection.llama.detokenize(part) for name, part in parts.items()}

    def after(self, station: Station) -> None:
        trace = self._trace
        if self._turn.conversation is None:
            return
        circumstances = Circumstances(
            change=self._turn.change,
            previous_tokens=self._previous_tokens,
            prompt_tokens=trace.prompt_tokens,
            reused_tokens=trace.reused_tokens,
            prefill_seconds=trace.prefill_seconds,
            divergence=self._divergence,
            kept_slot=self._previous is not None and trace.reason in ("warm", "server", "client"),
            restore_failed=trace.restore_failed,
            server_restarted=self._server_restarted,
            lora_changed=self._lora_changed,
        )
        trace.miss = explain(circumstances)
        trace.divergence_text = self._excerpt if trace.miss else None
