"""One run: several agents at once, mishaps between and during their turns, and then the comparison."""

import asyncio
import random
import time
from dataclasses import dataclass, field

from tests.differential.agents import MESSAGES, RESPONSES, Agent, body_for
from tests.rig.talk import CHAT, TOLERANCE, eventually, together
from tests.rig.tap import Tap

_ONE_UBATCH = ["-b", "512"]  # with more in a batch, the server's own cold prefill of a window can be wrong
MODELS = {
    "dense": ["dense"],
    "hybrid": ["hybrid"],
    "swa": ["swa", *_ONE_UBATCH],
    "swa-full": ["swa", "--swa-full", *_ONE_UBATCH],
}
POOLS = {"shared": ["-np", "2", "-kvu", "-c", "4096"], "divided": ["-np", "2", "-c", "4096"]}
RAM_CACHES = {"ram": ["--no-cache-idle-slots"], "no-ram": ["--cache-ram", "0"]}
_MISHAPS = ("sigterm", "sigkill", "server-killed", "lost-link")
_ROUNDS_PER_MISHAP = 3


@dataclass
class Result:
    compared: int = 0
    wrong: list = field(default_factory=list)
    needless_errors: int = 0  # in rounds with no mishap
    restores: int = 0


def run(rig, model, pool, ram_cache, seed, rounds, patch=""):
    """An odd seed has flash attention. `patch` is Python code to run in the proxy before it starts."""
    name, *flags = *MODELS[model], "-fa", "on" if seed % 2 else "off"
    tolerance = 2 * TOLERANCE[name]  # of thousands of answers, a few round worse than any in the other tests
    server = rig.server(name, *flags, *POOLS[pool], *RAM_CACHES[ram_cache], "--slot-save-path", rig.slot_dir)
    agents = [Agent(seed, number, path) for number, path in enumerate((CHAT, RESPONSES, MESSAGES, CHAT))]
    chance, result = random.Random(seed), Result()
    mishaps = chance.sample(_MISHAPS, len(_MISHAPS))
    with Tap(server) as tap:
        proxy = rig.proxy(tap, "--slot-dir", rig.slot_dir, "--drain-timeout", "0.05", patch=patch)
        for number in range(1, rounds + 1):
            turns = [lambda agent=agent: agent.act(proxy) for agent in chance.sample(agents, chance.randint(2, 4))]
            errors = sum(agent.errors for agent in agents)
            if number % _ROUNDS_PER_MISHAP:
                together(*turns)
                result.needless_errors += sum(agent.errors for agent in agents) - errors
            else:
                mishap, delay_s = mishaps[number // _ROUNDS_PER_MISHAP % len(mishaps)], chance.uniform(0, 0.5)
                together(*turns, lambda mishap=mishap, delay_s=delay_s: _suffer(mishap, delay_s, proxy, tap))
                eventually(lambda: proxy.get("/usher/ready").ok and proxy.status()["upstreams"][0]["models"])
        result.restores = len(tap.seen("action=restore"))
        proxy.kill()
    server.kill()
    _compare(rig.server(name, *flags, "-np", "1", "-c", "4096", "--cache-ram", "0"), tolerance, agents, result)
    return result


def _suffer(mishap, delay_s, proxy, tap):
    async def drop(_):
        raise asyncio.CancelledError

    time.sleep(delay_s)
    if mishap == "lost-link":
        tap.hook = drop
        tap.cut_connections()
        time.sleep(4 * delay_s)
        tap.hook = None
        return
    victim = tap.server if mishap == "server-killed" else proxy
    victim.stop() if mishap == "sigterm" else victim.kill()
    victim.start()


def _compare(server, tolerance, agents, result):
    for answer in (answer for agent in agents for answer in agent.answers):
        reply = server.post(CHAT, body_for(CHAT, answer.messages, cache_prompt=False, top_logprobs=20)).json()
        steps = reply["choices"][0]["logprobs"]["content"]
        cold = {each["id"]: each["logprob"] for each in steps[0]["top_logprobs"]}
        gaps = [abs(logprob - cold.get(token, -99)) for token, logprob in answer.logprobs.items()]
        for word, step in zip(answer.text.split(), steps, strict=False):
            if word != step["token"].strip():  # right only if it was all but as likely
                rival = next((each["logprob"] for each in step["top_logprobs"] if each["token"].strip() == word), -99)
                gaps.append((step["logprob"] - rival) / 2)
                break
        result.compared += 1
        if (gap := max(gaps, default=0)) > tolerance:
            result.wrong.append(f"{answer.path} is {gap:.3f} from a cold run, {answer.history}")
