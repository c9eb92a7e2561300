"""The proof, once for each model, that a sliding window's padded file gives the same answer as a cold run."""

from dataclasses import replace

from policies.cache import references
from policies.calls import Failed, Prefill, Prefilled, Restore, Save, Transferred
from policies.planning.rules import FILLER, Decision, Plan, scrub
from policies.prompts.tokens import pack
from policies.records import Reference
from policies.state.jobs import Attempt, Step
from policies.state.server import Server

TAG = "window"
_BEYOND_WINDOW_TOKENS = 16


def prove_padding(attempt: Attempt, server: Server) -> Decision | None:
    caps, catalog = server.caps, server.catalog
    if caps.namespace is None or not caps.pads_window or caps.why_no_restores or caps.is_vetted:
        caps.is_vetted = caps.namespace is not None
        return None
    scratch = Step("probe", Save(server.location.scratch_name, is_scratch=True), TAG, is_experiment=True)
    if (model := catalog.models[caps.namespace]).proven_window is None:
        results = [entry.result for entry in attempt.log if entry.step.tag == TAG]
        if not results:
            caps.defers_proof = caps.is_awaited and bool(caps.pins_use_ram_cache)
            return None if caps.defers_proof else _trial(server)
        match results:
            case [_, Transferred() as first, Prefilled() as cold, Transferred(), Prefilled() as warm] if (
                warm.reused_tokens == first.tokens
                and references.agree(Reference(0, cold.finite_logprobs), warm.finite_logprobs)
            ):
                return [scratch]
            case [_, Transferred() as first, _, _, _, Transferred() as last]:
                catalog.keep_model(model := replace(model, proven_window=_sizes(first, last, server)))
            case _:
                failure = next((result.message for result in results if isinstance(result, Failed)), "another answer")
                give_up(f"the test of a padded sliding window gave: {failure}", server)
                return [*scrub(server, erase_first=True), scratch]  # which deletes the padded file
    assert model.proven_window is not None
    caps.state_bytes, caps.is_vetted = model.proven_window, True
    server.costs.observe_sizes(*caps.state_bytes)
    return None


def give_up(why: str, server: Server) -> None:
    server.caps.why_no_restores = why
    server.log("info", "snapshots are off", why=why)


def _trial(server: Server) -> Plan:
    """A prompt just longer than the window gets one more token: first as it was computed, then from its file."""
    window, name = server.caps.window_tokens or 0, server.location.scratch_name
    size = window + _BEYOND_WINDOW_TOKENS
    tokens = pack(FILLER + position * 7 % 997 for position in range(size + 2))
    ask = Prefill(tokens, size + 2, size, logprobs=references.LOGPROBS)
    before = (
        Prefill(tokens, size, is_cached=False),
        Save(name, is_scratch=True, pads_window=window),
        ask,
    )
    first, second = (
        [Step("probe", c, TAG, is_experiment=True) for c in calls] for calls in (before, (Restore(name), ask))
    )
    return [*first, *scrub(server, erase_first=True), *second]


def _sizes(padded: Transferred, longer: Transferred, server: Server) -> tuple[float, float]:
    """The first file has one cell more in its window, and the second has two tokens more outside it."""
    _, both_kinds = server.caps.file_growth
    per_token = (longer.size_bytes - padded.size_bytes + both_kinds) / 3
    return longer.size_bytes - per_token * longer.tokens, per_token
