"""Finds out what a server can be asked to run, before any time is spent on it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from proxy.commands.bench.arms import Stage
from proxy.commands.bench.client import open_session
from proxy.commands.bench.meter import BenchError, read_counters, tokenized_prompts
from proxy.commands.bench.script import Workload
from proxy.commands.bench.voice import Voice, find_voice
from proxy.commands.bench.workloads import fresh_salt, standard
from proxy.llama.client import Llama, Refused, bearer


@dataclass(frozen=True)
class Survey:
    model: str
    slots: int
    context_tokens: int  # the context size of one slot
    obstacles: dict[str, str]  # why a workload cannot run here, by its name
    voice: Voice | None = field(default=None, repr=False)


def survey(stage: Stage, names: Sequence[str], seed: int) -> Survey:
    try:
        return asyncio.run(_survey(stage, names, seed))
    except Refused as refusal:
        if refusal.status == 401:
            raise BenchError("the server wants its API key: give it with --upstream-api-key") from None
        raise BenchError(f"{stage.server_url} is not a llama-server with a model loaded: {refusal}") from None


async def _survey(stage: Stage, names: Sequence[str], seed: int) -> Survey:
    async with open_session() as session:
        server = Llama(session, stage.server_url, bearer(stage.api_key))
        await read_counters(server, refuses_proxy=True)
        props = await server.get("/props")
        slots, context = props["total_slots"], props["default_generation_settings"]["n_ctx"]
        obstacles, voice = {}, None
        for workload in standard(names, slots, seed, fresh_salt()):
            if workload.before_restart and not stage.restart:
                obstacles[workload.name] = "it restarts the server, so give the server's command in place of a URL"
            elif workload.min_slots > slots:
                obstacles[workload.name] = f"it needs {workload.min_slots} slots and the server has {slots}: raise -np"
            elif (needed := await _context_needed(server, workload)) > context:
                obstacles[workload.name] = f"it needs {needed} tokens of context and a slot has {context}: raise -c"
            elif workload.is_spoken and (voice := await find_voice(server)) is None:
                obstacles[workload.name] = "this build and template cannot be made to generate a scripted tool call"
        return Survey(PurePath(props["model_path"]).name, slots, context, obstacles, voice)


async def _context_needed(server: Llama, workload: Workload) -> int:
    turns = workload.turns
    prompts = await tokenized_prompts(server, turns)
    return max(len(prompt) + int(turn.body["max_tokens"]) for prompt, turn in zip(prompts, turns, strict=True))
