"""How many slots there are, whether an idle one keeps its prompt, and whether they share one pool."""

from policies.flags.recommended import usual_flags
from proxy.commands.doctor.report import Finding, Inconclusive, Outcome, Passed, Report
from proxy.commands.doctor.server import ExaminedServer

_PROMPT_TOKENS = 128
_FILL_BUDGET_S = 90


async def single_slot(server: ExaminedServer, _: Report) -> Outcome:
    measurement = {"slots": server.total_slots}
    if server.total_slots > 1:
        return Passed("single-slot", f"The server has {server.total_slots} slots.", measurement)
    summary = (
        "The server has 1 slot. Every title request and sub-agent waits for the main conversation, and replaces it."
    )
    fix = "-np 4 -kvu. The context stays as it is; hybrid and sliding-window models need some more VRAM per slot."
    return Finding("single-slot", "slow", summary, fix, measurement)


async def idle_slots_cleared(server: ExaminedServer, _: Report) -> Outcome:
    if server.total_slots == 1:
        return Passed("idle-slots-cleared", "With one slot, none is idle while another works.")
    kept, other = server.two_slots()
    prompt = server.prompt(_PROMPT_TOKENS)
    await server.prefill(prompt, kept, cold=True)
    undisturbed = (await server.prefill(prompt := prompt + server.prompt(8), kept)).reused_tokens
    if undisturbed < _PROMPT_TOKENS // 2:
        raise Inconclusive(f"even an undisturbed slot reused only {undisturbed} of {_PROMPT_TOKENS} tokens")
    await server.overwrite(other)
    reused = (await server.prefill(prompt + server.prompt(8), kept)).reused_tokens
    measurement = {"tokens": len(prompt), "reused_tokens": reused}
    summary = f"After a request to another slot, a slot reused {reused} of its {len(prompt)} tokens."
    if reused >= _PROMPT_TOKENS // 2:
        return Passed("idle-slots-cleared", summary, measurement)
    fix = f"Start it with `usher run`, which adds {usual_flags()}."
    return Finding("idle-slots-cleared", "slow", f"Any request empties the idle slots. {summary}", fix, measurement)


async def shared_pool(server: ExaminedServer, report: Report) -> Outcome:
    """Tests whether the server's slots share one KV cache or each have their own, and returns the outcome to report.

    No route tells the size of the whole cache, so the test looks for cheap signs of sharing before it fills every slot.
    """
    slots, context = server.total_slots, server.context
    measurement = {"slots": slots, "context_per_slot": context}
    if slots == 1:
        return Passed("shared-pool", "The one slot has the whole pool.", measurement)
    if report.finding("idle-slots-cleared"):
        evidence = "idle slots are emptied, which the server does only in a shared pool"
    elif await _neighbour_moves_rounding(server):
        evidence = "the rounding of one slot's logits depends on how much another slot holds"
    elif await _filling_purges_a_slot(server, share := context // slots + 32):
        evidence = f"a slot lost its prompt when each was given {share} tokens"
    else:
        summary = f"The slots held {share * slots} tokens together, more than the {context} that each may use."
        return Passed("shared-pool", summary, measurement)
    summary = (
        f"{slots} slots share one pool, and each advertises {context} tokens: {evidence}. "
        "A full pool drops idle conversations silently, and fails the running ones."
    )
    fix = (
        f"None is needed while the conversations fit together. Otherwise -np {slots} -no-kvu -c {slots * context} "
        f"gives each its own {context} tokens, for {slots} times the KV memory."
    )
    return Finding("shared-pool", "note", summary, fix, measurement | {"evidence": evidence})


async def _neighbour_moves_rounding(server: ExaminedServer) -> bool:
    """Tells whether one slot's logits change, repeatably, with the number of tokens that another slot holds.

    That shows that the slots share one KV cache: the other slot's tokens then shift a prompt's place in the cache, and
    with it the order in which attention sums, which changes the rounding.
    """
    slot, neighbour = server.two_slots()
    prompt, answers = server.prompt(80), []
    for other in server.slots:
        await server.overwrite(other)
    for neighbour_tokens in (1, 37, 1, 37):
        await server.overwrite(slot)
        await server.prefill(server.prompt(neighbour_tokens), neighbour, cold=True)
        answers.append(await server.ask(prompt, slot, cold=True))
    # A back end whose rounding differs from run to run proves nothing here.
    return all(a.is_finite for a in answers) and answers[:2] == answers[2:] and answers[0] != answers[1]


async def _filling_purges_a_slot(server: ExaminedServer, share: int) -> bool:
    if len(server.slots) < server.total_slots:
        raise Inconclusive("it needs every slot idle")
    first, *others = server.slots
    sample = await server.prefill(server.prompt(min(share, 256)), first, cold=True)
    seconds = sample.seconds / sample.prefilled_tokens * share * server.total_slots
    if seconds > _FILL_BUDGET_S:
        raise Inconclusive(f"no sign of sharing was seen, but filling the slots to prove it would take {seconds:.0f} s")
    await server.prefill(prompt := server.prompt(share), first, cold=True)
    if (await server.prefill(prompt := prompt + server.prompt(1), first)).reused_tokens < share // 2:
        raise Inconclusive("even an undisturbed slot does not reuse its prompt")
    for slot in others:
        await server.prefill(server.prompt(share), slot, cold=True)
    # The server purges the lowest id first.
    return (await server.prefill(prompt + server.prompt(1), first)).reused_tokens < share // 2
