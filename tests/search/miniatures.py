"""Scales a day and its command down, so that the rig's tiny models play it in seconds."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from tests.rig.templates import template_folder
from tests.search.scripts import most_at_once, requests_of, script_of
from tests.sim.memory import Checkpoint, State
from tests.sim.setups import TINY, MiB, Setup

_MODELS = {"dense": "tiny-glm", "hybrid": "tiny-qwen", "swa": "tiny-gemma"}
_DEFAULT_RAM_MIB = 8192
_TEMPLATE_TOKENS, _MESSAGE_TOKENS = 400, 40  # at most what Qwen3.5's template adds for tools, and to each message
_ROOMY = 8  # times the context that the day needs


@dataclass(frozen=True)
class Miniature:
    script: list
    setup: Setup
    options: str  # of `usher run`
    keeps_thoughts: bool
    is_slow: bool = False  # True takes a model whose prefill outweighs the calls around it, for timing

    @property
    def model(self):
        name = "tiny-mtp" if self.setup.drafter == "mtp" else _MODELS[self.setup.machine.memory]
        return f"{name}-slow" if self.is_slow else name

    def flags(self, folder, model_path):
        """Writes the template into `folder`. The model is its own draft model."""
        source = (template_folder() / "Qwen3.5-4B.jinja").read_text()
        source = re.sub(r".*If you choose to call a function.*\n", "", source)  # 300 tokens in every prompt
        if self.keeps_thoughts:
            source = source.replace("loop.index0 > ns.last_query_index", "true")
        (template := folder / "template.jinja").write_text(source)
        words = [str(model_path) if word == "draft.gguf" else word for word in self.setup.flags()]
        words += ["--spec-draft-n-max", "1"] * (self.setup.drafter in ("mtp", "model"))
        words += ["-fa", "off"] * (not self.setup.window)  # faster on a CPU, but it would change a window's files
        return " ".join([*words, "--chat-template-file", str(template), "-lv", "4"])


def miniature_of(day):
    """The context, the RAM cache and the proxy's limits hold as many of its longest conversation as at full size."""
    day = structs.replace(day, agent=None)  # the real agents have a day of their own; see `tests.clients`
    command, large = day.command, script_of(day)
    steps = {part: tuple(map(_small_step, getattr(day, part))) for part in ("before", "steps")}
    script = script_of(structs.replace(day, system=_prompt(day.system), tools=_prompt(day.tools), **steps))
    memory = "hybrid" if command.drafter == "mtp" else command.memory  # only that tiny model has such a head
    machine = replace(TINY[memory], draft_speedup=1.5 if command.drafter else 1, drafter=command.drafter or "mtp")
    setup = replace(command.setup, machine=machine, batch=512, ubatch=128)

    longest_large, longest = _longest(large, lambda request: request.size), _longest(script, _real_size)
    needed_large, needed = (most_at_once(large), most_at_once(script, _real_size))
    if not setup.shares_pool:
        needed_large, needed = longest_large, longest
    context = -(-int(needed * max(1, min(_ROOMY, command.context / max(1, needed_large)))) // 256) * 256
    setup = replace(setup, context=context * (1 if setup.shares_pool else setup.slot_count))

    state_large, state = _state(longest_large, command.checkpoints), _state(longest, command.checkpoints)
    if command.ram_mib not in (0, _DEFAULT_RAM_MIB):
        ram_mib = command.ram_mib * state.ram_bytes(setup) / state_large.ram_bytes(command.setup)
        setup = replace(setup, ram_mib=max(1, round(ram_mib)))
    file_share = state.bytes(setup) / state_large.bytes(command.setup)
    sizes = {"--slot-dir-size": command.folder_mib, "--write-budget": command.budget_mib}
    options = " ".join(f"{name} {int(mib * MiB * file_share) + 1}" for name, mib in sizes.items() if mib is not None)
    options += f" --profile {Path(__file__).with_name('profile.toml')}"
    return Miniature(script, setup, options, command.template != "rewriting")


def _longest(script, size):
    return max(map(size, requests_of(script)), default=1)


def _real_size(request):
    return request.size + _TEMPLATE_TOKENS + _MESSAGE_TOKENS * len(request.chat.messages)


def _state(size, checkpoints):
    return State(size=size, checkpoints=[Checkpoint(size, 0, 0, None)] * min(8, checkpoints))


def _small_step(step):
    sizes = {"words": _prompt(step.words), "result": _prompt(step.result)}
    return structs.replace(step, thoughts=_reply(step.thoughts), reply=_reply(step.reply), **sizes)


def _prompt(size):
    """The root keeps the order of sizes, and leaves those of a shrunk case almost as they are."""
    return min(size, int(4 * size**0.5))


def _reply(size):
    return min(size, int(size**0.4))
