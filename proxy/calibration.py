"""The probe: how a model rewinds, how its server treats a window, and which stored snapshots are its own."""

import contextlib

from policies import probe, references, trust
from policies.contents import Content, Ending, Scope
from policies.snapshots import Reference, Snapshot
from policies.tokens import Tokens
from proxy.executor import Executor, RewindTooCostly
from proxy.llama import Refused
from proxy.logs import log, warn_once
from proxy.state_file import CacheLayout, layout_of_size, read_layout
from proxy.trace import Phase


async def calibrate(executor: Executor) -> None:
    """Leaves a few tokens in the executor's slot, unless another request has done it meanwhile."""
    async with executor.connection.calibrating:
        if executor.state.traits.needs_probe:
            await _calibrate(executor)


async def _calibrate(executor: Executor) -> None:
    state, traits = executor.state, executor.state.traits
    executor.trace.step("probe")
    executor.trace.enter(Phase.PREFILL)
    tokens = await executor.connection.renderer.tokenizer.tokenize(probe.TEXT, remember=False)
    state.replace(executor.slot, Content(is_known=False))
    if traits.needs_snapshot_probe:
        await _probe_snapshots(executor, tokens)
    if traits.may_keep_whole_window or traits.has_adapters:
        await _probe_ram_cache(executor, tokens)
    state.replace(executor.slot, Content(scope=Scope(), held_tokens=probe.TOKENS, ending=Ending.REPLY))


async def _probe_snapshots(executor: Executor, text: Tokens) -> None:
    traits, connection = executor.state.traits, executor.connection
    start, saves = 0, []
    for tokens, step in probe.experiments(text):
        options = {"n_probs": 5, "cache_prompt": start > 0} | (await executor.marks(tokens, start, step))[1]
        result = await executor.send_prefill(tokens[: step.end].tolist(), options)
        if not start:
            traits.keeps_checkpoints = probe.shows_checkpoints(result.batch_ends)
        start = executor.slot.content.held_tokens = step.end
        try:
            saves.append(await executor.save_scratch())
        except Refused as refusal:
            traits.can_save = False
            warn_once("snapshots are off", connection.label, upstream=connection.label, why=f"saving gave {refusal}")
            return
    traits.rewind, traits.checkpoint_spacing = probe.conclude(result.reused_tokens)
    first, saved = saves[0], saves[-1]
    per_token = (saved.size_bytes - first.size_bytes) / max(1, saved.tokens - first.tokens)
    traits.file_growth = saved.size_bytes - per_token * saved.tokens, per_token
    connection.shelf.is_visible = connection.store.take_scratch(connection.shelf, saved.size_bytes)
    if connection.store.folder is not None and not connection.shelf.is_visible:
        why = "--slot-dir is not this server's --slot-save-path"
        warn_once("snapshots last for this run only", connection.label, upstream=connection.label, why=why)
    layout = await _read_layout(executor)
    if layout is not None and (connection.shelf.is_visible or not traits.keeps_checkpoints or traits.window_tokens):
        traits.shares_pool = layout.streams < traits.slot_count
        if layout.has_window is not None:
            traits.window_tokens = (traits.window_tokens or trust.LARGEST_WINDOW_TOKENS) if layout.has_window else 0
    # The builds that report the size of their slots are also those that cannot reuse a saved window.
    if traits.window_tokens and traits.keeps_checkpoints and await connection.reports_slot_sizes():
        traits.can_restore = False
        why = "this build cannot reuse a saved sliding window, so the server's RAM cache stands in"
        log.info("snapshots are off", upstream=connection.label, why=why)
    canary = {token: logprob for token, logprob in result.logprobs.items() if logprob is not None}
    namespace = await _find_namespace(executor, connection.identity(saved.size_bytes), canary)
    for snapshot in executor.state.catalog.in_namespace(namespace):
        trust.observe_snapshot(snapshot, traits)
    traits.namespace = namespace
    if executor.slot.content.is_empty:
        await executor.overwrite()


async def _read_layout(executor: Executor) -> CacheLayout | None:
    await executor.erase()
    try:
        saved = await executor.save_scratch()
    except Refused:
        return None
    if not executor.connection.shelf.is_visible:
        return layout_of_size(saved.size_bytes, executor.state.traits.slot_count)
    return read_layout(executor.connection.store.read_scratch(executor.connection.shelf))


async def _probe_ram_cache(executor: Executor, text: Tokens) -> None:
    """Pushes a short prompt out of the slot, and sees whether it comes back."""
    traits = executor.state.traits
    short = text[-probe.SHORT_TOKENS - 1 :].tolist()  # the cache would not keep the start of a prompt that it has
    first = await executor.send_prefill(short[:-1], {"cache_prompt": False})
    traits.keeps_checkpoints = probe.shows_checkpoints(first.batch_ends)
    await executor.overwrite()
    traits.pins_use_ram_cache = (await executor.send_prefill(short, {})).reused_tokens > 1


async def _find_namespace(executor: Executor, identity: str, canary: probe.Canary) -> str:
    connection = executor.connection
    store, settings = connection.store, connection.state_settings
    found = await store.namespaces(identity, canary, settings)
    found.sort(key=lambda each: -sum(snapshot.size_bytes for snapshot in store.catalog.in_namespace(each[0])))
    for namespace, predates_references in found:
        stored = store.catalog.in_namespace(namespace)
        if not stored or not executor.state.traits.can_restore:
            return namespace
        if (reference := references.reference_of(stored)) is None:
            if not predates_references:
                continue
            await _adopt(executor, stored)
        elif await _still_holds(executor, reference):
            for snapshot in stored:
                if not predates_references and not references.vouches_for(reference, snapshot):
                    store.drop(snapshot)
        else:
            log.info("stored snapshots are not used", upstream=connection.label, why="the server's answers differ")
            continue
        store.note_settings(namespace, settings)
        return namespace
    return store.new_namespace(identity, canary, settings)


async def _adopt(executor: Executor, stored: list[Snapshot]) -> None:
    """Nothing tells under which settings these were made, so today's count as theirs."""
    traits = executor.state.traits
    whole = (s for s in stored if s.held_tokens == len(s.tokens) or not trust.is_cut_to_window(s, traits))
    if (snapshot := references.best_to_adopt(whole)) and (logprobs := await _after(executor, snapshot, probe.FILLER)):
        executor.connection.store.note_reference(snapshot, Reference(probe.FILLER, logprobs))


async def _still_holds(executor: Executor, snapshot: Snapshot) -> bool:
    assert snapshot.reference is not None
    return references.agree(snapshot.reference, await _after(executor, snapshot, snapshot.reference.token))


async def _after(executor: Executor, snapshot: Snapshot, token: int) -> dict[int, float]:
    """The log-probabilities that follow the snapshot and one more token. Empty if it cannot be restored."""
    logprobs = {}
    with contextlib.suppress(Refused, RewindTooCostly):
        if await _load_with_room(executor, snapshot):
            options = Scope.of(snapshot).options | {"n_probs": references.LOGPROBS}
            prompt = [*snapshot.tokens, token]
            logprobs = (await executor.send_prefill(prompt, options, min_reuse=len(snapshot.tokens))).logprobs
    await executor.station.stopped(executor.claim)
    await executor.scrub(erase_first=True)
    return {token: logprob for token, logprob in logprobs.items() if logprob is not None}


async def _load_with_room(executor: Executor, snapshot: Snapshot) -> bool:
    """A restore does not purge idle slots from a full pool, as a prefill would."""
    station, state = executor.station, executor.state
    while True:
        await executor.scrub()
        try:
            return await executor.load(snapshot) is not None
        except Refused:
            idle = [slot for slot in state.table.free_slots() if not slot.content.is_empty]
            if not idle or state.traits.shares_pool is False:
                raise
            with station.chore_on(min(idle, key=lambda slot: slot.content.held_tokens)) as chore:
                await Executor(station, chore, Scope(), executor.trace).erase()
