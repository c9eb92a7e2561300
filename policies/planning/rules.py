"""What a rule can ask for, and the rules and steps that several goals share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from policies.cache import references
from policies.cache.costs import MIN_GAIN_TOKENS
from policies.cache.slot_cache import Prompt
from policies.calls import Erase, Failure, Prefill, Prefilled, Restore, Save
from policies.prompts.tokens import Tokens, has_picture, pack
from policies.records import Reference, Snapshot
from policies.state.jobs import Attempt, Phase, Step
from policies.state.server import Server
from policies.state.slots import Slot
from policies.views import Verdict

FILLER = 1000  # a token id that every vocabulary has
OVERWRITE = Prefill(pack([0]), 1, is_cached=False)


@dataclass(frozen=True, slots=True)
class Wait:
    """Ask again after the next event, or at that time."""

    until: float = math.inf
    for_poll: bool = False


@dataclass(frozen=True, slots=True)
class RenderFirst:
    prompt: Prompt
    with_cut_points: bool


Plan = list[Step]  # taken in order, until one fails
Decision = Plan | Wait | RenderFirst | Verdict
Rule = Callable[[Attempt, Server], Decision | None]


def decide(rules: Sequence[Rule], attempt: Attempt, server: Server) -> Decision:
    """The first rule that applies gives the decision. A job to which none applies is done."""
    return next((decision for rule in rules if (decision := rule(attempt, server))), Verdict.DONE)


def wait_for_poll(attempt: Attempt, server: Server) -> Decision | None:
    """To notice other clients. The answer comes only between two batches, so it can make a request miss one."""
    if attempt.log or server.polled_tick > attempt.granted_tick:
        return None
    is_private = server.info.is_private
    would_delay = any(other.call if is_private else _is_in_long_prefill(other, server) for other in server.serving())
    return Wait(for_poll=True) if server.has_foreign_work or not would_delay else None


def stop_after_failure(attempt: Attempt, _: Server) -> Decision | None:
    """For a background job, which costs only a prefill if it fails."""
    if (last := attempt.last) is not None and last.found_nan:
        return Verdict.NON_FINITE
    return Verdict.FAILED if last is not None and last.failure else None


def make_reference(attempt: Attempt, server: Server) -> Decision | None:
    """After a save. It uses the prompt's own next token where it can, so that the slot loses nothing."""
    call, job = attempt.last and attempt.last.step.call, attempt.job
    if not isinstance(call, Save) or (snapshot := server.catalog.snapshots.get(call.name)) is None:
        return None
    assert attempt.slot is not None and job.tokens is not None
    if not references.is_better(snapshot, references.reference_of(server.catalog.in_namespace(snapshot.namespace))):
        return None
    size = len(snapshot.tokens)
    has_next = size + 1 < len(job.tokens) and job.tokens[:size] == snapshot.tokens
    if not server.caps.memory.restores_in_part and not (has_next and size == snapshot.held_tokens):
        return None
    tokens = job.tokens if has_next else snapshot.tokens + pack([FILLER])
    if has_picture(tokens[: size + 1]):  # only the client can send it again
        return None
    if not server.may_reuse(attempt.slot.cache, job.scope, tokens, size + 1):
        return None
    call = Prefill(tokens, size + 1, size, logprobs=references.LOGPROBS, is_for_client=job.depth == 0)
    plan = [Step(f"prefill {size + 1}", call, "prefill", learn=noting_reference(snapshot, tokens[size], server))]
    if snapshot.held_tokens > size + MIN_GAIN_TOKENS and not job.erases:  # the rollback has cost it its reply
        plan += [Step("scrub", Erase()), Step(f"restore {size}", Restore(snapshot.name))]
    return plan


def noting_reference(snapshot: Snapshot, token: int, server: Server) -> Callable[[Prefilled], None]:
    def note(result: Prefilled) -> None:
        catalog = server.catalog
        if (current := catalog.snapshots.get(snapshot.name)) is None or result.has_nan:
            return
        earlier = [other for other in catalog.in_namespace(snapshot.namespace) if other.reference]
        ran_alone = len(server.table.free_slots()) == server.info.slot_count - 1
        catalog.update(current, reference=Reference(token, result.finite_logprobs, ran_alone))
        for other in earlier:
            catalog.update(other, reference=None)

    return note


def scrub(server: Server, slot: Slot | None = None, *, erase_first: bool = False) -> Plan:
    """Empties a slot. On older builds only one uncached token drops its checkpoints.

    `erase_first` keeps the state out of the server's RAM cache.
    """
    erase = [Step("scrub", Erase(), "scrub")] * server.caps.can_save
    overwrite = Step("scrub", OVERWRITE, "scrub", is_experiment=True)
    plan = [*erase * (erase_first or server.caps.distrusts_ram_cache), overwrite, *erase]
    return [replace(plan[0], slot=slot), *plan[1:]]


def prefill(call: Prefill, tag: object, *, may_be_held: bool) -> Plan:
    """Older builds abort on a prompt that ends exactly at a checkpoint.

    So where the slot may hold all of it already, the same prompt with another last token goes first, which drops any
    such checkpoint.
    """
    step = Step(f"prefill {call.end}", call, tag)
    if not may_be_held:
        return [step]
    other: Tokens = call.tokens[: call.end - 1] + pack([int(call.tokens[call.end - 1] == 0)])
    return [replace(step, call=replace(call, tokens=other)), step]


def save_exactly(plan: Plan, save: Step, server: Server) -> Plan:
    """`plan` brings the slot to where the file must end."""
    is_exclusive = server.caps.shares_window_cells
    return [*plan[:-1], *(replace(step, is_exclusive=is_exclusive) for step in (*plan[-1:], save))]


def was_refused(attempt: Attempt, kind: type) -> bool:
    last = attempt.last
    return last is not None and isinstance(last.step.call, kind) and last.failure is Failure.REFUSED


def _is_in_long_prefill(attempt: Attempt, server: Server) -> bool:
    job, last = attempt.job, attempt.last
    if attempt.ticket is None or job.tokens is None or attempt.has_first_token or job.phase is Phase.CHECKING:
        return False
    assert last is not None
    start = last.step.call.start if isinstance(last.step.call, Prefill) else attempt.position
    return len(job.tokens) - start > server.info.ubatch // 4
