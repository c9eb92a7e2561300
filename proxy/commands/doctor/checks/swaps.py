"""How long a copy to the server's RAM cache freezes another stream. The copy runs on the loop that decodes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import pairwise
from statistics import median

from policies.calls import Prefilled
from policies.flags.recommended import usual_flags
from proxy.commands.doctor.report import Finding, Inconclusive, Outcome, Passed, Report
from proxy.commands.doctor.server import ExaminedServer
from proxy.llama.client import Llama

SLOW_SWAP_S = 0.25
SWAP_FIX = f"Start it with `usher run`, which adds {usual_flags()} and keeps each conversation in its slot."
_SHORT_TOKENS, _LONG_TOKENS = 96, 4096
_PREFILL_BUDGET_S = 20
_ROUNDS = 3


class _Bystander:
    """A stream that notes when each of its tokens arrives."""

    def __init__(self, server: ExaminedServer, slot: int) -> None:
        self.arrivals: list[float] = []
        self.task = asyncio.create_task(self._listen(server, slot))

    async def _listen(self, server: ExaminedServer, slot: int) -> None:
        body = {"prompt": server.prompt(4), "id_slot": slot} | server.generating(server.context // 2)
        async for _ in server.llama.stream("/completion", body):
            self.arrivals.append(time.perf_counter())

    async def wait_for_tokens(self, count: int) -> None:
        goal = len(self.arrivals) + count
        while len(self.arrivals) < goal:
            if self.task.done():
                self.task.result()
                raise Inconclusive("the stream that was to be watched ended early")
            await asyncio.sleep(0.002)

    async def watch(self, llama: Llama, prompt: list[int]) -> tuple[float, Prefilled]:
        """Has the server prefill `prompt` in any slot, and measures how that stalls another reply that is streaming.

        Returns the stream's longest wait for a token, in seconds, and the result of the prefill.
        """
        await self.wait_for_tokens(2)
        last = len(self.arrivals) - 1
        result = await llama.prefill(prompt, None)
        await self.wait_for_tokens(2)
        return max(later - earlier for earlier, later in pairwise(self.arrivals[last:])), result


@asynccontextmanager
async def _watching(server: ExaminedServer, slot: int) -> AsyncIterator[_Bystander]:
    bystander = _Bystander(server, await server.claim(slot))
    try:
        await bystander.wait_for_tokens(2)
        yield bystander
    finally:
        bystander.task.cancel()
        await asyncio.gather(bystander.task, return_exceptions=True)
        # The slot stays busy until the server notices the hang-up, and must not be pinned before.
        await asyncio.sleep(0 if server.shows_slots else 2)
        while await server.is_busy(slot):
            await asyncio.sleep(0.05)


async def slow_cache_update(server: ExaminedServer, _: Report) -> Outcome:
    if server.total_slots == 1:
        return Passed("slow-cache-update", "With one slot, there is no other stream to freeze.")
    slot, other = server.two_slots()
    short = server.prompt(_SHORT_TOKENS)
    sample = await server.prefill(short, slot, cold=True)
    if not await _returns_from_ram(server, short, slot):
        return Passed("slow-cache-update", "A displaced prompt did not come back: the RAM cache is off, or too small.")
    affordable = max(512, int(_PREFILL_BUDGET_S * _SHORT_TOKENS / sample.seconds))
    tokens = min(_LONG_TOKENS, affordable, server.context // 4)
    if tokens < 2 * _SHORT_TOKENS:
        raise Inconclusive("the context is too small to time a swap")
    async with _watching(server, other) as bystander:
        short_s = await _time_swaps(server, bystander, _SHORT_TOKENS, slot)
        long_s = await _time_swaps(server, bystander, tokens, slot)
    # Two sizes keep what does not grow with the prompt, such as recurrent state, out of the slope.
    full_s = long_s + max(0, long_s - short_s) / (tokens - _SHORT_TOKENS) * (server.context - tokens)
    measurement = {"tokens": tokens, "freeze_s": round(long_s, 4), "full_context_freeze_s": round(full_s, 4)}
    summary = (
        f"Swapping {tokens} tokens through the RAM cache froze another stream for {long_s * 1e3:.0f} ms. "
        f"That projects to {full_s * 1e3:.0f} ms for a full context of {server.context}."
    )
    if full_s < SLOW_SWAP_S:
        return Passed("slow-cache-update", summary, measurement)
    return Finding("slow-cache-update", "slow", summary, SWAP_FIX, measurement)


async def _returns_from_ram(server: ExaminedServer, prompt: list[int], slot: int) -> bool:
    # Unpinned, a short prefix goes to the slot that holds the prompt, and every build saves that slot first.
    if (await server.llama.prefill(prompt[:4], None)).slot != slot:
        raise Inconclusive("the server does not choose slots by prefix, so no swap could be provoked")
    await server.overwrite(slot)
    return (await server.llama.prefill(prompt + server.prompt(1), None)).reused_tokens >= len(prompt) // 2


async def _time_swaps(server: ExaminedServer, bystander: _Bystander, tokens: int, slot: int) -> float:
    """Measures the seconds for which a stream stalls while the server moves a prompt to or from its RAM cache.

    The prompt has `tokens` tokens. Returns the stall of the slower direction, less the pause that any small request
    causes.
    """
    prompt, outward, inward, usual = server.prompt(tokens), [], [], []
    await server.prefill(prompt, slot, cold=True)
    for repeat in range(_ROUNDS):
        # Each round's prefix is longer than what the last left in a slot, and token 0 never continues it.
        prefix = prompt[: 4 + repeat]
        outward.append((await bystander.watch(server.llama, prefix))[0])
        usual.append((await bystander.watch(server.llama, [*prefix, 0, 0, 0, 0]))[0])
        gap_s, result = await bystander.watch(server.llama, prompt := prompt + server.prompt(1))
        inward.append(gap_s if result.prefilled_tokens <= len(prefix) else 0)  # or the gap was a prefill's
    return max(0, max(median(outward), median(inward)) - median(usual))
