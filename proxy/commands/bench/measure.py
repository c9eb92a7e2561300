"""Plays one workload against one URL, and measures it."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from proxy.commands.bench.client import Client, Reply, open_session
from proxy.commands.bench.meter import BenchError, Counters, new_tokens, read_counters, tokenized_prompts, trie_size
from proxy.commands.bench.script import Workload
from proxy.llama.client import Llama, bearer


@dataclass(frozen=True)
class Result:
    """The measurements of one run of a workload. Times are in seconds."""

    prefilled: int
    waited: int  # the prefilled tokens without those of the pauses
    floor: int
    decode_calls: int
    seconds: float
    prefilled_by_server: list[int]
    replies: list[Reply] = field(repr=False)

    @staticmethod
    def joined(parts: Sequence["Result"]) -> "Result":
        """Adds up the measurements of a conversation's consecutive parts. Its floor is that of the last part."""
        return Result(
            prefilled=sum(part.prefilled for part in parts),
            waited=sum(part.waited for part in parts),
            floor=parts[-1].floor,
            decode_calls=sum(part.decode_calls for part in parts),
            seconds=sum(part.seconds for part in parts),
            prefilled_by_server=[sum(each) for each in zip(*(part.prefilled_by_server for part in parts), strict=True)],
            replies=[reply for part in parts for reply in part.replies],
        )

    @property
    def over_floor(self) -> float:
        return self.waited / self.floor

    @property
    def ttfts(self) -> list[float]:
        return [reply.ttft for reply in self.replies if not reply.error and not reply.in_background]

    @property
    def user_ttfts(self) -> list[float]:
        """The times to the first token after each user message but the first."""
        return [
            each.ttft for each in self.replies[1:] if not each.error and each.body["messages"][-1]["role"] == "user"
        ]

    def over_new(self, role: str | None = None) -> float:
        """Returns how many times more tokens the requests waited for than a perfect cache would have had to prefill.

        A perfect cache prefills only a request's last message. The first request is left out, and `role` keeps only the
        requests whose last message has that role. The result is NaN if no request is left.
        """
        later = [each for each in self.replies[1:] if each.new_tokens]
        later = [each for each in later if role in (None, each.body["messages"][-1]["role"])]
        new = sum(reply.new_tokens for reply in later)
        return sum(reply.waited_tokens for reply in later) / new if new else math.nan

    @property
    def worst_gap(self) -> float:
        return max(reply.worst_gap for reply in self.replies)

    @property
    def failures(self) -> list[str]:
        return [reply.error for reply in self.replies if reply.error]


def percentile(values: Sequence[float], percent: int) -> float:
    """Returns a percentile by nearest rank, so always a value that was measured, or NaN if there are no values."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1] if values else math.nan


def run_workload(
    workload: Workload,
    url: str,
    *server_urls: str,
    restart: Callable[[], object] | None = None,
    api_key: str | None = None,
    on_reply: Callable[[Reply], None] | None = None,
) -> Result:
    """Sends a benchmark workload's requests to `url`, and returns the measured times and token counts.

    The counters of the servers in `server_urls` are summed; by default they are read from `url` itself. `restart`
    restarts whatever is under test, at the same addresses, and returns once that is ready.
    """

    async def run() -> Result:
        async with open_session() as session:
            target = Llama(session, url, bearer(api_key))
            servers = [Llama(session, server_url, bearer(api_key)) for server_url in server_urls] or [target]
            return await _measure(workload, target, servers, restart, on_reply)

    return asyncio.run(run())


async def _measure(
    workload: Workload,
    target: Llama,
    servers: list[Llama],
    restart: Callable[[], object] | None,
    on_reply: Callable[[Reply], None] | None,
) -> Result:
    if workload.is_spoken and workload.voice is None:
        raise BenchError(f"the {workload.name} workload needs a server that can be made to call a tool")
    prompts = await tokenized_prompts(servers[0], workload.turns)
    floor = trie_size(prompts) - trie_size(prompts[: len(workload.earlier_turns)])

    if workload.before_restart is None:
        before = [await read_counters(server) for server in servers]
    elif restart is None:
        raise BenchError(f"the {workload.name} workload needs a way to restart the server")
    else:
        earlier = Client(target, on_reply)
        await earlier.play(workload.before_restart)
        if errors := [reply.error for reply in earlier.replies if reply.error]:
            raise BenchError(f"a request before the restart failed: {errors[0]}")
        before = await _counters_across(restart, servers)

    client, started = Client(target, on_reply, workload.voice), time.perf_counter()
    await client.play(workload.script)
    seconds = time.perf_counter() - started - sum(turn.pause_s for turn in workload.turns)
    for reply in client.replies if workload.is_spoken else ():
        reply.new_tokens = await new_tokens(servers[0], reply.body)

    spent = [(await read_counters(server)).since(start) for server, start in zip(servers, before, strict=True)]
    prefilled = [counters.prefilled for counters in spent]
    decode_calls = sum(counters.decode_calls for counters in spent)
    waited = sum(prefilled)
    if workload.is_spoken:  # the server generates its replies, so only the first prompt and the new words need a wait
        floor = len(prompts[0]) + sum(reply.new_tokens for reply in client.replies[1:])
    if any(turn.pause_s for turn in workload.turns):
        waited = sum(reply.waited_tokens for reply in client.replies)
    return Result(sum(prefilled), waited, floor, decode_calls, seconds, prefilled, client.replies)


async def _counters_across(restart: Callable[[], object], servers: list[Llama]) -> list[Counters]:
    """Calls `restart`, and returns for each server the /metrics counts from which later work is measured.

    They are the counts from before the restart, or zero if the restart has reset that server's counters. So the test
    requests that a proxy sends as it starts are counted against the proxy.
    """
    old = [await read_counters(server) for server in servers]
    await asyncio.to_thread(restart)
    new = [await read_counters(server) for server in servers]
    return [Counters(0, 0) if b.prefilled < a.prefilled else a for a, b in zip(old, new, strict=True)]
