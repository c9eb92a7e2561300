"""The values that are worth trying for each setting, on this machine, this build and this model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from policies.flags.recommended import Flags, safe_batch
from proxy.commands.tune.ngrams import SIMPLE, Ngrams
from proxy.commands.tune.setups import MTP, Draft, Placement, Setup
from proxy.llama.server_command import ServerCommand

LARGEST_UBATCH = 8192
_UBATCHES = (256, 512, 1024, 2048, 4096, LARGEST_UBATCH)
_MARGINS_MIB = (512, 256)
_DRAFT_LENGTHS = (1, 2, 3, 4, 6, 8, 16)
_FIRST_DRAFT_LENGTH = 3
_NGRAM_LENGTHS = (7, 15, 47)  # with the token before it, a draft fills a batch of 8, 16 or 48
_NGRAM_MATCHES = (3, 4, 6, 8, 12, 24)


@dataclass(frozen=True, slots=True)
class Machine:
    cores: int  # physical ones that this process may use
    cpus: int
    has_gpu: bool


@dataclass(frozen=True, slots=True)
class Model:
    """Facts about the model, and the slots and context that the server gives it under the user's own command."""

    slots: int
    context_tokens: int  # of one conversation
    layers: int | None
    has_mtp: bool
    has_window: bool


class Options:
    def __init__(self, command: ServerCommand, machine: Machine, model: Model) -> None:
        self.command, self.machine, self.model, self.original = command, machine, model, Setup.of(command)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the server settings to tune, in the order in which to try them.

        Those that usually matter most come first, since the time may not last for all.
        """
        if self.machine.has_gpu:
            return "draft", "ubatch", "placement", "ngrams", "threads", "flash_attention", "batch_threads"
        return "threads", "draft", "ubatch", "ngrams", "batch_threads", "flash_attention"

    def command_for(self, setup: Setup) -> ServerCommand:
        return setup.applied_to(self.command, self._context_flags)

    def around(self, setup: Setup, name: str, prefill_tokens: int) -> list[Setup]:
        """Lists the usable sets of server flags that differ from `setup` only in the setting `name`.

        `prefill_tokens` is the longest prefill of a timed run, and limits the ubatch sizes that are worth trying.
        """
        values: dict[str, Iterable[object]] = {
            "threads": self._threads(setup.threads),
            "batch_threads": self._threads(setup.batch_threads or setup.threads),
            "ubatch": [size for size in _UBATCHES if prefill_tokens / 16 < size < 2 * max(256, prefill_tokens)],
            "flash_attention": ["on"] if setup.flash_attention == "off" else ["off"],
            "placement": self._placements(setup.placement),
            "draft": self._drafts(setup.draft),
            "ngrams": [None, *(Ngrams(SIMPLE, n, m, n) for m in _NGRAM_LENGTHS for n in _NGRAM_MATCHES if n <= m)],
        }
        others = dict.fromkeys(setup.with_value(name, value) for value in values[name])
        return [other for other in others if other != setup and self.is_possible(other)]

    def is_possible(self, setup: Setup) -> bool:
        """Tells whether a set of server flags can be tried with this build, model and command.

        It cannot if the build lacks a flag, or if a script or an environment variable overrules one. Nor can it if the
        batch is too small for the drafts, if the batch size would corrupt a sliding-window model's cache, or if the
        server would no longer recognise the kind of its draft model.
        """
        command = self.command_for(setup)
        added = {word for word in command.words if word.startswith("--")} - set(self.command.words)
        given = command.settings
        holds_drafts = given.batch >= self.model.slots * (setup.longest_draft + 1)  # or else the server ends
        keeps_window = not self.model.has_window or given.batch <= given.ubatch or safe_batch(given) is not None
        # The server reads a draft model's kind from its file only if the command names no kind at all.
        keeps_draft = not (setup.ngrams and setup.draft and not setup.draft.kinds)
        is_safe = holds_drafts and keeps_draft and (keeps_window or given.get("--swa-full") == "1")
        return is_safe and added <= command.offered_flags and Setup.of(command) == setup

    @property
    def _context_flags(self) -> Flags:
        """The `--ctx-size` flag that keeps the context at the size that the user's own command got.

        It is empty if that command sets the size itself. Without the flag, the server shrinks the context to make other
        settings fit.
        """
        given, model = self.command.settings, self.model
        is_shared = given.shares_pool(model.slots) and not given.is_set("--kv-unified-per-slot")
        tokens = model.context_tokens * (1 if is_shared else model.slots)
        return {} if given.number("--ctx-size") else {"--ctx-size": str(tokens)}

    def _threads(self, present: int | None) -> list[int]:
        cores, cpus = self.machine.cores, self.machine.cpus
        counts = dict.fromkeys((cores, cores // 2, cpus, (present or cores) * 3 // 4))
        return [count for count in counts if 1 <= count <= cpus and count != present]

    def _placements(self, present: Placement) -> list[Placement]:
        if not self.machine.has_gpu:
            return []
        if present.is_fitted:
            return [Placement().having("--fit-target", margin) for margin in _MARGINS_MIB]
        found, layers = [Placement()], self.model.layers or 0
        step = max(1, layers // 20)
        if on_cpu := present.number("--n-cpu-moe"):
            found.append(present.having("--n-cpu-moe", max(0, on_cpu - step)))
        if (on_gpu := present.number("--n-gpu-layers")) is not None and on_gpu <= layers:
            found.append(present.having("--n-gpu-layers", on_gpu + step))
        return found

    def _drafts(self, present: Draft | None) -> list[Draft | None]:
        found: list[Draft | None] = [None, self.original.draft]
        if self.model.has_mtp and not (present and MTP in present.kinds):
            found.insert(0, Draft((MTP,), False, _FIRST_DRAFT_LENGTH))
        if present and (present.has_model or any(kind.startswith("draft") for kind in present.kinds)):
            shorter = [length for length in _DRAFT_LENGTHS if length < present.length][-1:]
            longer = [length for length in _DRAFT_LENGTHS if length > present.length][:1]
            found += [replace(present, length=length) for length in (*shorter, *longer, _FIRST_DRAFT_LENGTH)]
        return found
