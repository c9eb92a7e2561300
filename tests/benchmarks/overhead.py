"""`python -m tests.benchmarks.overhead`"""

import asyncio
import re
import resource
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import click
import orjson
import psutil  # type: ignore[import-untyped, unused-ignore]

from proxy.addresses import free_port
from proxy.commands.bench.arms import ProxyOptions, proxy_service, running, scratch_folder
from proxy.commands.bench.client import Client, Reply, open_session
from proxy.commands.bench.compare import orderly_exit
from proxy.commands.bench.meter import BenchError
from proxy.commands.bench.script import InOrder, Together, Turn
from proxy.commands.bench.workloads import crowd, long_history
from proxy.commands.local.service import Service
from proxy.llama.client import Llama
from tests.benchmarks import fronts
from tests.benchmarks.output import json_option, print_markdown, save_json

PAIRS, MESSAGE_TOKENS = 150, 280  # 450 kB, which is about 100,000 tokens of code
WARM_UP_TURNS, TIMED_TURNS = 5, 40
STREAMS, CONVERSATIONS, CONVERSATION_TOKENS = 256, 1000, 2000
LOAD_SECONDS = 600  # a bound: the streams, at a token a second, are hung up on as soon as all are flowing
FRONTS: dict[str, fronts.Front] = {
    "nginx": fronts.nginx,
    "vllm-router": fronts.vllm_router,
    "usher": lambda upstream, folder: proxy_service(upstream, folder, ProxyOptions()),
}


@dataclass(frozen=True)
class Latency:
    body_bytes: int
    direct_ms: float
    added_ms: dict[str, float]


@dataclass(frozen=True)
class Memory:
    streams: int
    conversations: int
    idle_mb: float
    loaded_mb: float
    cpu_seconds: float


def fake_server(folder: Path, slots: int, token_delay_s: float = 0) -> Service:
    port = free_port()
    flags = ["--port", str(port), "--slots", str(slots), "--token-delay", str(token_delay_s)]
    return Service([sys.executable, "-m", "tests.rig.fake", *flags], port, folder / f"fake-{port}.log")


def require_success(replies: Sequence[Reply], arm: str) -> None:
    if errors := [reply.error for reply in replies if reply.error]:
        raise BenchError(f"{len(errors)} requests through {arm} failed, the first with: {errors[0]}")


def measure_latency(scale: float) -> Latency:
    history = long_history(
        pairs=round(PAIRS * scale), message_tokens=MESSAGE_TOKENS, follow_ups=WARM_UP_TURNS + TIMED_TURNS
    )
    with scratch_folder() as folder, ExitStack() as services:
        urls = {}
        for arm in ("direct", *FRONTS):
            server = fake_server(folder, slots=4)  # one each: usher must be its server's only client
            chain = [server] if arm == "direct" else [server, FRONTS[arm](server.url, folder)]
            services.enter_context(running(*chain))
            urls[arm] = chain[-1].url
        times = asyncio.run(first_token_ms(urls, history.turns))
    added = {arm: median(a - b for a, b in zip(times[arm], times["direct"], strict=True)) for arm in FRONTS}
    return Latency(len(orjson.dumps(history.turns[-TIMED_TURNS].body)), median(times["direct"]), added)


async def first_token_ms(urls: dict[str, str], turns: Sequence[Turn]) -> dict[str, list[float]]:
    """Each turn goes to every arm before the next does, so that the machine's drift falls on all alike."""
    async with open_session() as session:
        clients = {arm: Client(Llama(session, url)) for arm, url in urls.items()}
        for turn in turns:
            for arm, client in clients.items():
                await client.play(turn)
                require_success(client.replies, arm)
                await asyncio.sleep(0.02)  # what one arm does after its reply must not delay the next arm
    return {arm: [1e3 * reply.ttft for reply in client.replies[-TIMED_TURNS:]] for arm, client in clients.items()}


def measure_memory(scale: int) -> Memory:
    streams, conversations = STREAMS * scale, CONVERSATIONS * scale
    turns = crowd(agents=conversations, turns=1, system_tokens=CONVERSATION_TOKENS).turns
    limits = "--max-conversations", str(conversations), "--max-queue", str(streams)
    with scratch_folder() as folder:
        server = fake_server(folder, slots=STREAMS, token_delay_s=1)  # llama-server has no more; the rest queue
        proxy = proxy_service(server.url, folder, ProxyOptions(), *limits)
        with running(server, proxy):
            assert proxy.process
            process = psutil.Process(proxy.process.pid)
            idle, start_up_seconds = process.memory_info().rss, sum(process.cpu_times()[:2])
            load = resident_bytes_under_load(proxy.url, process, turns, streams)
            try:
                loaded = asyncio.run(asyncio.wait_for(load, LOAD_SECONDS))
            except TimeoutError:
                raise BenchError(f"usher did not take {conversations:,} conversations in {LOAD_SECONDS} s") from None
            cpu_seconds = sum(process.cpu_times()[:2]) - start_up_seconds
    return Memory(streams, conversations, idle / 1e6, loaded / 1e6, cpu_seconds)


async def resident_bytes_under_load(url: str, proxy: psutil.Process, turns: Sequence[Turn], streams: int) -> int:
    """Makes each turn's conversation known to the proxy, and holds the last `streams` of them open."""
    brief = [turn.with_options(max_tokens=1) for turn in turns[:-streams]]
    held = [Reply(turn.with_options(max_tokens=LOAD_SECONDS)) for turn in turns[-streams:]]
    async with open_session() as session:
        target = Llama(session, url)
        client = Client(target)
        await client.play(Together([InOrder(list(brief[lane::STREAMS])) for lane in range(STREAMS)]))
        require_success(client.replies, "usher")
        tasks = [asyncio.create_task(client.send(reply)) for reply in held]
        try:
            while sum(bool(reply.token_times) for reply in held) + await gauge(target, "queued_requests") < streams:
                if any(task.done() for task in tasks):
                    require_success(held, "usher")
                    raise BenchError(f"usher never had all {streams} streams open at once")
                await asyncio.sleep(0.5)
            if (known := await gauge(target, "conversations")) < len(turns):
                raise BenchError(f"usher remembers only {known} of {len(turns)} conversations")
            return int(proxy.memory_info().rss)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def gauge(proxy: Llama, name: str) -> float:
    async with proxy.open("GET", "/metrics", {}, None) as metrics:
        [value] = re.findall(rf"^usher_{name}(?:{{.*}})? (\S+)", await metrics.text(), re.MULTILINE)
    return float(value)


def allow_open_files(count: int) -> None:
    """The children inherit the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < count:
        raise BenchError(f"this benchmark needs {count} open files, and the hard limit is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))


@click.command()
@click.option("--tenfold/--no-tenfold", default=True, show_default=True, help="Also measure at ten times the size.")
@json_option("overhead")
def main(tenfold: bool, json_path: Path) -> None:
    """The time that each proxy adds to a warm turn, and usher's memory under load, in front of a fake server."""
    scales = (1, 10) if tenfold else (1,)
    with orderly_exit():
        allow_open_files(3 * STREAMS * scales[-1])
        latencies = [measure_latency(scale) for scale in (0.1, *scales)]
        print_markdown(
            ["Warm turn", "Direct", *(f"Added by {arm}" for arm in FRONTS), "usher / vllm-router"],
            (
                [
                    f"{row.body_bytes / 1e3:,.0f} kB",
                    *(f"{ms:.2f} ms" for ms in (row.direct_ms, *row.added_ms.values())),
                    f"{row.added_ms['usher'] / row.added_ms['vllm-router']:.2f}",
                ]
                for row in latencies
            ),
        )
        memories = [measure_memory(scale) for scale in scales]
        print_markdown(
            ["Streams at once", "Known conversations", "RSS when idle", "RSS under load", "CPU time"],
            (
                [
                    f"{row.streams:,}",
                    f"{row.conversations:,}",
                    f"{row.idle_mb:.0f} MB",
                    f"{row.loaded_mb:.0f} MB",
                    f"{row.cpu_seconds:.1f} s",
                ]
                for row in memories
            ),
        )
        setup = {"timed_turns": TIMED_TURNS, "conversation_tokens": CONVERSATION_TOKENS}
        save_json(json_path, setup, [*latencies, *memories])


if __name__ == "__main__":
    main()
