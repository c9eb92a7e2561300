"""Helpers for the requests with which the proxy tests a model."""

from collections.abc import Generator

from policies.cache import references
from policies.cache.slot_cache import scope_of
from policies.calls import Call, Prefill, Restore, Result, Save
from policies.planning.rules import Decision, Plan, scrub
from policies.prompts.tokens import pack
from policies.records import Snapshot
from policies.state.jobs import Attempt
from policies.state.server import Server
from policies.state.slots import Slot
from policies.state.steps import Purpose, Step


def probe(call: Call) -> Step:
    return Step(Purpose.PROBE, call)


def scratch_file(server: Server, *, tests_window: bool = False) -> Save:
    return Save(server.location.scratch_name, is_scratch=True, tests_window=tests_window)


def ask_for_reference(snapshot: Snapshot, server: Server, slot: Slot | None = None) -> Plan:
    """Returns the steps that restore a cache file and ask for the next token's log-probabilities, to verify the model.

    The steps run in `slot`, or by default in the slot that the task already holds.
    """
    assert snapshot.reference is not None
    size, tokens = len(snapshot.tokens), snapshot.tokens + pack([snapshot.reference.token])
    call = Prefill(tokens, size + 1, size, logprobs=references.LOGPROBS, min_reuse=size)
    asking = Step(Purpose.PROBE, call, lora=scope_of(snapshot).lora)
    return [*scrub(server, slot, erase_first=True), probe(Restore(snapshot.name)), asking]


def try_calls(attempt: Attempt, *calls: Call) -> Generator[Decision, None, list[Result | None]]:
    """Yields a plan that sends test requests to the server in order, and then returns the list of their results.

    The list ends with the first failure, if there is one.
    """
    before = len(attempt.log)
    yield [probe(call) for call in calls]
    return [entry.result for entry in attempt.log[before:]]
