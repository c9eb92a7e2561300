"""What a rule can ask for, and the rules and steps that several goals share."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace

from policies.cache import references
from policies.cache.slot_cache import Prompt
from policies.calls import Erase, Prefill, Save
from policies.prompts.tokens import has_picture, pack
from policies.state.jobs import Attempt, Goal, Phase
from policies.state.server import Server
from policies.state.slots import Slot
from policies.state.steps import Purpose, Step
from policies.views import Verdict

FILLER = 1000  # a token id that every vocabulary has
OVERWRITE = Prefill(pack([0]), 1, is_cached=False)
SWAP, ERASE = Step(Purpose.SWAP, OVERWRITE), Step(Purpose.ERASE, Erase())


@dataclass(frozen=True, slots=True)
class Wait:
    """A rule's decision to be asked again after the next event, or at the time `until`."""

    until: float = math.inf
    for_poll: bool = False


@dataclass(frozen=True, slots=True)
class RenderFirst:
    prompt: Prompt
    with_cut_points: bool


Plan = list[Step]  # the steps are taken in order, until one fails
Decision = Plan | Wait | RenderFirst | Verdict
Rule = Callable[[Attempt, Server], Decision | None]  # a rule changes nothing; None means that it does not apply
Procedure = Generator[Decision, None, None]  # a fixed sequence, which goes on once each decision has been carried out


def wait_for_poll(attempt: Attempt, server: Server) -> Decision | None:
    """Returns a decision to wait for a fresh reading of `/slots` before a task first uses the server, or else None.

    The reading shows work that the proxy did not send. It is skipped if it would cost a request the time of a batch,
    unless such work has been seen before.
    """
    if attempt.log or server.polled_tick > attempt.granted_tick:
        return None
    is_private = server.info.is_private
    would_delay = any(other.call if is_private else _is_in_long_prefill(other, server) for other in server.serving())
    return Wait(for_poll=True) if server.has_foreign_work or not would_delay else None


def stop_after_failure(attempt: Attempt, _: Server) -> Decision | None:
    """Returns the verdict that ends a background task if its last step failed or found NaN, or else None.

    Giving up costs only a later prefill.
    """
    if (last := attempt.last) is not None and last.found_nan:
        return Verdict.NON_FINITE
    return Verdict.FAILED if last is not None and last.failure else None


def make_reference(attempt: Attempt, server: Server) -> Decision | None:
    """Returns a step that computes one token after a newly saved cache file, to note its log-probabilities, or None.

    A later start asks for them again, to test that the server still computes the same. Each model has one such
    reference file, so the step is proposed only if the new file would be a better one. The token is the prompt's own
    next token where possible, so that the slot loses nothing.
    """
    call, job = attempt.last and attempt.last.step.call, attempt.job
    if not isinstance(call, Save) or (snapshot := server.catalog.snapshots.get(call.name)) is None:
        return None
    assert job.tokens is not None
    if not references.is_better(snapshot, references.reference_of(server.catalog.in_namespace(snapshot.namespace))):
        return None
    size = len(snapshot.tokens)
    has_next = size + 1 < len(job.tokens) and job.tokens[:size] == snapshot.tokens
    if not server.caps.memory.restores_in_part and not (has_next and size == snapshot.held_tokens):
        return None
    tokens = job.tokens if has_next else snapshot.tokens + pack([FILLER])
    if has_picture(tokens[: size + 1]) or not server.may_reuse(attempt.cache, job.scope, tokens, size + 1):
        return None
    call = Prefill(tokens, size + 1, size, logprobs=references.LOGPROBS, is_for_client=job.goal is Goal.SERVE)
    return [Step(Purpose.REFERENCE, call, snapshot=snapshot)]


def scrub(server: Server, slot: Slot | None = None, *, erase_first: bool = False) -> Plan:
    """Returns the steps that empty a slot completely, its rollback checkpoints included.

    They include a prefill of one uncached token, since on older builds nothing else drops the checkpoints.
    `erase_first` keeps the server from copying the slot's contents to its RAM cache.
    """
    erase = [Step(Purpose.SCRUB, Erase())] * server.caps.can_save
    plan = [*erase * (erase_first or server.caps.distrusts_ram_cache), Step(Purpose.SCRUB, OVERWRITE), *erase]
    return [replace(plan[0], slot=slot), *plan[1:]]


def save_exactly(plan: Plan, save: Step, server: Server) -> Plan:
    """Returns the given steps, which bring a slot to where its cache file must end, followed by the step that saves it.

    The steps are marked to run with no other work between them where another slot's batch could overwrite a part of
    this slot's sliding window.
    """
    is_exclusive = server.caps.shares_window_cells
    return [replace(step, is_exclusive=is_exclusive) for step in (*plan, save)]


def _is_in_long_prefill(attempt: Attempt, server: Server) -> bool:
    job, last = attempt.job, attempt.last
    if attempt.ticket is None or job.tokens is None or attempt.has_first_token or job.phase is Phase.CHECKING:
        return False
    assert last is not None
    return len(job.tokens) - last.position > server.info.ubatch // 4
