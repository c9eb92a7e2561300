"""A stand-in for llama-server in virtual time, whose speed and memory depend on its flags.

Each machine has the speeds that its owners have published. How a flag changes them is assumed, in the direction and
about the size that users report. `Hardware.wait` is the truth that a search is judged by.
"""

import asyncio
import contextlib
import itertools
import math
import random
import re
from dataclasses import dataclass, field, replace

import gguf

from proxy.commands.tune import ngrams
from proxy.commands.tune.launcher import Dropped
from proxy.commands.tune.options import Machine
from proxy.commands.tune.setups import MTP, Draft, Placement, Setup
from proxy.commands.tune.tuner import Tuner
from proxy.llama.client import Llama
from proxy.llama.server_command import ServerCommand
from tests.sim.setups import MACHINES

HELP = """--ctx-size --threads --threads-batch --batch-size --ubatch-size --flash-attn --fit --fit-target --n-gpu-layers
--n-cpu-moe --spec-type --spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-draft-n-max N (default: 3)"""
CORES, LAYERS, CONTEXT, END = 16, 60, 131_072, 1
_VOCABULARY = {"<end>": END}


@dataclass(frozen=True)
class Hardware:
    name: str
    memory_mib: int
    weights_mib: int
    cpu_slowdown: float  # of a reply, were all weights on the CPU
    batch_token: float  # what a drafted token adds to a pass, as a share
    acceptance: float = 0.0  # of each token that MTP drafts; 0 for a model without it
    growth_mib: int = 300  # that a ubatch of 512 takes at the full context, beyond what a start reserves
    load_s: float = 8.0

    def reserved_mib(self, setup):
        speeds, per_token = MACHINES[self.name], 0.6 if setup.flash_attention != "off" else 4
        draft = 500 + 100 * setup.draft.length if setup.draft else 0
        return speeds.token_bytes * CONTEXT / 2**20 + setup.ubatch * per_token + draft

    def share_on_gpu(self, setup):
        if setup.placement.is_fitted:
            room = self.memory_mib - (setup.placement.number("--fit-target") or 1024) - self.reserved_mib(setup)
            return min(LAYERS, int(LAYERS * room / self.weights_mib)) / LAYERS
        on_cpu = setup.placement.number("--n-cpu-moe") or 0
        return max(0, min(LAYERS, setup.placement.number("--n-gpu-layers") or LAYERS) - on_cpu) / LAYERS

    def fits(self, setup, depth):
        growth = self.growth_mib * math.sqrt(setup.ubatch / 512) * depth / CONTEXT
        return self.weights_mib * self.share_on_gpu(setup) + self.reserved_mib(setup) + growth <= self.memory_mib

    def _slowdown(self, setup, threads):
        """Against the published speeds, which are those of the server's own placement and threads."""

        def relative(share, count):
            speed = min(count, CORES * 0.75) / (CORES * 0.75) / (1 + 0.4 * max(0, count / CORES - 1))
            return share + (1 - share) * self.cpu_slowdown / speed

        return relative(self.share_on_gpu(setup), threads or CORES) / relative(self.share_on_gpu(DEFAULTS), CORES)

    def _attention(self, setup, rates, depth):
        return (1 / rates[1] - 1 / rates[0]) * depth / 65536 * (2 if setup.flash_attention == "off" else 1)

    def prefill_seconds(self, setup, tokens, depth):
        speeds = MACHINES[self.name]
        published_ubatch = 2048 if speeds.call_s > 1 else 512
        flat = math.ceil(tokens / setup.ubatch) * speeds.call_s
        flat += tokens * (1 / speeds.prefill[0] - speeds.call_s / published_ubatch)
        slowdown = self._slowdown(setup, setup.batch_threads or setup.threads)
        return flat * slowdown + tokens * self._attention(setup, speeds.prefill, depth + tokens / 2)

    def pass_seconds(self, setup, depth, drafted=0, *, is_rejected=False, by_model=False):
        speeds = MACHINES[self.name]
        flat = speeds.draft_speedup / speeds.decode[0] * self._slowdown(setup, setup.threads)
        seconds = flat * (1 + drafted * (self.batch_token + 0.15 * by_model))
        seconds += speeds.draft_speedup * self._attention(setup, speeds.decode, depth)
        seconds += drafted * self._attention(setup, speeds.prefill, depth)
        if is_rejected and speeds.memory == "hybrid":  # it goes back to a checkpoint, and makes a second pass
            seconds += self.pass_seconds(setup, depth, drafted // 4)
        return seconds

    def wait(self, setup, work):
        length, depth = setup.draft.length if setup.draft else 0, work.reply_depth
        token_s = self.pass_seconds(setup, depth, length, by_model=True)
        token_s /= sum(self.acceptance**count for count in range(length + 1))
        if drafter := setup.ngrams:
            counts, size = work.drafted(drafter), drafter.length
            seconds = counts.undrafted * token_s + counts.in_accepted / size * self.pass_seconds(setup, depth, size)
            seconds += counts.in_rejected / size * self.pass_seconds(setup, depth, size, is_rejected=True)
            token_s = seconds / counts.tokens
        prefill_s = sum(self.prefill_seconds(setup, each.new_tokens, each.depth) for each in work.requests)
        return prefill_s + work.reply_tokens * token_s

    def grid(self, *, speculates=True):
        """Every setup of a grid that is wider than the search's options, if it holds the full context."""
        drafts = [None, *(Draft((MTP,), False, k) for k in (1, 2, 3, 4, 5, 6) if self.acceptance and speculates)]
        sizes = [(n, m) for n in (4, 8, 12) for m in (8, 15, 24, 48) if n <= m and speculates]
        drafters = [None, *(ngrams.Ngrams(ngrams.SIMPLE, n, m, n) for n, m in sizes)]
        placements = [Placement().having("--fit-target", margin) for margin in (256, 512, 1024)]
        for values in itertools.product((256, 512, 1024, 2048, 4096), ("auto", "off"), placements, drafts, drafters):
            if self.fits(setup := Setup(None, None, *values), CONTEXT):
                yield setup


DEFAULTS = Setup(None, None, 512, "auto", Placement(), None, None)
HARDWARE = {
    each.name: each
    for each in (
        Hardware("rtx3090", 24_576, 17_600, 12, 0.03, acceptance=0.72, growth_mib=450),
        Hardware("strix-qwen", 100_000, 21_000, 2, 0.12, acceptance=0.72),
        Hardware("strix-gemma", 100_000, 17_000, 2, 0.12),
        Hardware("cpu-experts", 48_000, 90_000, 8, 0.4, load_s=20),
    )
}


@dataclass
class Running:
    hardware: Hardware
    setup: Setup
    context: int
    model_path: str
    rng: random.Random
    noise: float
    fault: str | None
    held: list[int] = field(default_factory=list)

    def __post_init__(self):
        self.drift = self.rng.lognormvariate(0, self.noise * 2 / 3)  # for as long as this process runs

    def jitter(self):
        return self.drift * self.rng.lognormvariate(0, self.noise)


@dataclass(frozen=True)
class StandIn(Llama):
    server: Running = None

    async def get(self, path):
        context = {"n_ctx": self.server.context}
        return {"total_slots": 1, "default_generation_settings": context, "model_path": self.server.model_path}

    async def post(self, path, body):
        if path == "/apply-template":
            return {"prompt": "".join(f"<start>{m['role']}\n{m['content']}<end>" for m in body["messages"])}
        if path == "/tokenize":
            pieces = re.findall(r"<\w+>| ?[A-Za-z]{1,7}|\s+|.", body["content"])
            return {"tokens": [_VOCABULARY.setdefault(piece, len(_VOCABULARY) + 1) for piece in pieces]}
        return {}

    async def stream(self, path, body):
        s, prompt = self.server, body["prompt"]
        reused = len(s.held) if body["cache_prompt"] and prompt[: len(s.held)] == s.held else 0
        reused = min(reused, len(prompt) - 1)
        seconds = s.hardware.prefill_seconds(s.setup, len(prompt) - reused, reused) * s.jitter()
        await asyncio.sleep(10**6 if s.fault == "hangs" else seconds)
        if not s.hardware.fits(s.setup, len(prompt)):
            raise Dropped("it ended: out of memory")
        s.held, timings = (
            list(prompt),
            {"cache_n": reused, "prompt_n": len(prompt) - reused, "prompt_ms": 1e3 * seconds},
        )
        if not body["n_predict"]:
            top = {"nan": {7: None}, "wrong": {8: -0.1}}.get(s.fault, {7: -0.1})
            tops = [{"id": token, "logprob": logprob} for token, logprob in top.items()]
            yield {"stop": True, "timings": timings, "completion_probabilities": [{"id": 7, "top_logprobs": tops}]}
            return
        forced = [int(token) for token in re.findall(r"\d+", body.get("grammar", ""))]
        said = forced or [s.rng.randrange(10_000, 50_000) for _ in range(body["n_predict"])]
        at, spent, drafted, accepted, jitter = 0, 0.0, 0, 0, s.jitter()
        while at < len(said):
            size, right, seconds = self._pass(said[at:]) if at else (0, 0, 0.0)
            await asyncio.sleep(seconds * jitter)
            tokens, spent, drafted, accepted = (
                said[at : at + right + 1],
                spent + seconds,
                drafted + size,
                accepted + right,
            )
            s.held += tokens
            at += len(tokens)
            counts = {"predicted_n": at, "predicted_ms": 1e3 * spent * jitter, "draft_n": drafted}
            yield {"tokens": tokens, "timings": timings | counts | {"draft_n_accepted": accepted}}
        s.held.pop()

    def _pass(self, coming):
        """Returns the tokens drafted, those accepted, and the seconds."""
        s, depth = self.server, len(self.server.held)
        if (drafter := s.setup.ngrams) and s.held[-1] < 10_000:
            n, earlier = drafter.match, range(depth - 2, drafter.match, -1)
            if end := next((end for end in earlier if s.held[end - n : end] == s.held[-n:]), None):
                draft = s.held[end : end + drafter.length]
                same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(draft, coming[:-1], strict=False))
                right = len(list(same))
                return (
                    len(draft),
                    right,
                    s.hardware.pass_seconds(s.setup, depth, len(draft), is_rejected=right < len(draft)),
                )
        length, right = min(s.setup.draft.length, len(coming) - 1) if s.setup.draft else 0, 0
        while right < length and s.rng.random() < s.hardware.acceptance:
            right += 1
        return length, right, s.hardware.pass_seconds(s.setup, depth, length, by_model=True)


class VirtualLoop(asyncio.SelectorEventLoop):
    """Skips ahead wherever it would sleep."""

    def __init__(self):
        super().__init__()
        self._now, self._selector.select = 0.0, self._skip

    def _skip(self, timeout):
        self._now += timeout
        return []

    def time(self):
        return self._now


@dataclass
class Run:
    """One run of the tuner. `faults` gives a setup's fault: "nan", "wrong", "hangs" or None."""

    hardware: Hardware
    folder: object
    flags: str = ""
    seed: int = 0
    minutes: float = 30
    noise: float = 0.03
    faults: object = lambda setup: None
    started: list = field(default_factory=list)

    def command(self, words):
        command = ServerCommand(words)
        command._usage = HELP
        return command

    def tune(self, cancel_after_s=None):
        model, rng = self.folder / "model.gguf", random.Random(self.seed)
        header = gguf.GGUFWriter(model, "model")
        header.add_block_count(LAYERS)
        header.add_uint32("model.nextn_predict_layers", bool(self.hardware.acceptance))
        for write in (header.write_header_to_file, header.write_kv_data_to_file, header.close):
            write()

        @contextlib.asynccontextmanager
        async def launch(command):
            self.started.append(setup := Setup.of(command))
            await asyncio.sleep(self.hardware.load_s)
            if not self.hardware.fits(setup, 0):
                raise Dropped("it failed to start: out of memory")
            # Without -c, a setup that needs more memory gets less context.
            context = command.settings.number("--ctx-size") or CONTEXT - 4096 * (not setup.needs_no_more_than(DEFAULTS))
            running = Running(self.hardware, setup, int(context), str(model), rng, self.noise, self.faults(setup))
            yield StandIn(None, "", server=running)

        async def main():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(tuner.run(60 * self.minutes), cancel_after_s or 60 * self.minutes)
            self.seconds = asyncio.get_running_loop().time()

        self.words, self.said = ["llama-server", "-m", str(model), "-np", "1", *self.flags.split()], []
        tuner = Tuner(launch, self.command(self.words), Machine(CORES, 2 * CORES, True), self.folder, self.said.append)
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(main())
        self.result, self.work = tuner.result(), tuner._lab.work
        self.original, self.winner = (Setup.of(self.command(words)) for words in (self.words, self.result.command))
        return self

    def wait(self, setup):
        return self.hardware.wait(setup, self.work)

    def planted_best(self):
        return min(self.hardware.grid(), key=self.wait)

    def by_llama_bench(self):
        """The choice of a noiseless search by `llama-bench`'s usual tests: no speculation, and depth 0."""
        hardware = replace(self.hardware, growth_mib=0)  # those tests never see the memory that depth takes
        return min(
            hardware.grid(speculates=False),
            key=lambda setup: hardware.prefill_seconds(setup, 512, 0) + 128 * hardware.pass_seconds(setup, 0),
        )
