"""Cleaning a server's cache after non-finite logits."""

import math

from policies import probe, recovery
from policies.contents import Content
from policies.slots import Slot
from proxy import metrics
from proxy.executor import Executor
from proxy.llama import Llama

_CANARY = "The quick brown fox jumps over the lazy dog, and then"
_FLUSHES = 3
_CACHE_BLOCK_TOKENS = 256  # attention reads whole blocks of cells, used or not
_MARGIN_TOKENS = 64  # the server generates a little more before it notices a hang-up


async def passes_canary(llama: Llama, slot: int | None = None) -> bool:
    return await llama.logits_are_finite(_CANARY, slot, {"cache_prompt": False})


async def recover(executor: Executor) -> None:
    """Erasing frees cache cells but leaves their NaN, which leaks into whatever is computed beside them."""
    station, state = executor.station, executor.state
    slots = recovery.suspects(state) or [executor.slot]
    tokens = sum(max(state.poisoned.get(slot, 0), slot.content.held_tokens) + _MARGIN_TOKENS for slot in slots)
    try:
        for attempt in range(_FLUSHES):
            await _empty(slots, executor)
            if await _overwrites_cleanly(tokens * 2**attempt, executor):
                break
            if recovery.can_spread(state):  # the NaN lies between other slots' cells
                slots = [slot for slot in state.table.slots if not slot.content.is_empty]
                tokens += sum(slot.content.held_tokens for slot in slots)
        await executor.scrub(erase_first=True)
        async with station.call(executor.claim):
            is_sound = await passes_canary(executor.connection.llama, executor.slot.id)
        if is_sound:
            await executor.scrub(erase_first=True)
        else:
            metrics.non_finite.labels("canary_failed").inc()
            station.distrust("it gives non-finite logits even for a clean prompt")
    finally:
        for slot in list(state.poisoned) if recovery.can_spread(state) else slots:
            state.poisoned.pop(slot, None)


async def _empty(slots: list[Slot], executor: Executor) -> None:
    for slot in slots:
        if slot is not executor.slot:
            with executor.station.chore_on(slot) as chore:
                await Executor(executor.station, chore, executor.scope, executor.trace).scrub(erase_first=True)
    await executor.scrub(erase_first=True)


async def _overwrites_cleanly(tokens: int, executor: Executor) -> bool:
    size = min(math.ceil(tokens / _CACHE_BLOCK_TOKENS) * _CACHE_BLOCK_TOKENS, executor.state.traits.context_tokens - 1)
    executor.trace.step(f"flush {size}")
    executor.state.replace(executor.slot, Content(is_known=False))
    filler = [probe.FILLER + position % 100 for position in range(size)]
    result = await executor.send_prefill(filler, executor.options | {"cache_prompt": False, "n_probs": 1})
    return None not in result.logprobs.values()
