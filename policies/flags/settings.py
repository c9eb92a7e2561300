"""llama-server's settings, read as the server reads them: `config.ini`, then variables, then the command line."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Self

from policies.flags.presets import PRESETS

PREDICTION_PORT = "AIP_HTTP_PORT"  # under AIP_MODE=PREDICTION, this variable overrides even --port
ON_WORDS, OFF_WORDS = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")
_DEFAULT_UBATCH, _DEFAULT_BATCH, _DEFAULT_SLOTS = 512, 2048, 4
_INI_LINE = re.compile(r"\[[ \t]*(?P<section>[^]]*?)[ \t]*\]|(?P<key>[\w.-]+)[ \t]*=[ \t]*(?P<value>[^;#]*)")


@dataclass(frozen=True, slots=True)
class _Option:
    flags: str  # separated by spaces; the first flag is the option's name in this module
    variable: str = ""
    opposites: str | None = None  # the flags that turn a switch off; None for an option that takes a value
    changes_state: bool = False  # a cache computed under another value is wrong or unreadable

    @property
    def name(self) -> str:
        return self.flags.split()[0]


_OPTIONS = (
    _Option("--model -m", "LLAMA_ARG_MODEL"),
    _Option("--hf-repo -hf -hfr", "LLAMA_ARG_HF_REPO"),
    _Option("--models-preset", "LLAMA_ARG_MODELS_PRESET"),
    _Option("--parallel -np", "LLAMA_ARG_N_PARALLEL"),
    _Option("--ubatch-size -ub", "LLAMA_ARG_UBATCH"),
    _Option("--batch-size -b", "LLAMA_ARG_BATCH"),
    _Option("--cache-ram -cram", "LLAMA_ARG_CACHE_RAM"),
    _Option("--cache-idle-slots", "LLAMA_ARG_CACHE_IDLE_SLOTS", "--no-cache-idle-slots"),
    _Option("--ctx-checkpoints -ctxcp --swa-checkpoints", "LLAMA_ARG_CTX_CHECKPOINTS"),
    _Option("--checkpoint-min-step -cms", "LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT"),
    _Option("--cache-prompt", "LLAMA_ARG_CACHE_PROMPT", "--no-cache-prompt"),
    _Option("--cache-reuse", "LLAMA_ARG_CACHE_REUSE"),
    _Option("--slot-save-path"),
    _Option("--slots", "LLAMA_ARG_ENDPOINT_SLOTS", "--no-slots"),
    _Option("--kv-unified -kvu", "LLAMA_ARG_KV_UNIFIED", "--no-kv-unified -no-kvu"),
    _Option("--ctx-size -c", "LLAMA_ARG_CTX_SIZE"),
    _Option("--kv-unified-per-slot", "LLAMA_ARG_KV_UNIFIED_PER_SLOT"),
    _Option("--slot-prompt-similarity -sps"),
    _Option("--sleep-idle-seconds"),
    _Option("--spec-type", "LLAMA_ARG_SPEC_TYPE"),
    _Option("--spec-draft-model -md --model-draft", "LLAMA_ARG_SPEC_DRAFT_MODEL"),
    _Option("--spec-draft-hf -hfd -hfrd --hf-repo-draft", "LLAMA_ARG_SPEC_DRAFT_HF_REPO", changes_state=True),
    _Option("--spec-draft-n-max", "LLAMA_ARG_SPEC_DRAFT_N_MAX"),
    _Option("--spec-ngram-simple-size-n"),
    _Option("--spec-ngram-simple-size-m"),
    _Option("--spec-ngram-mod-n-match"),
    _Option("--spec-ngram-mod-n-min"),
    _Option("--spec-ngram-mod-n-max"),
    _Option("--threads -t", "LLAMA_ARG_THREADS"),
    _Option("--threads-batch -tb"),
    _Option("--fit -fit", "LLAMA_ARG_FIT"),
    _Option("--fit-target -fitt", "LLAMA_ARG_FIT_TARGET"),
    _Option("--n-gpu-layers -ngl --gpu-layers", "LLAMA_ARG_N_GPU_LAYERS"),
    _Option("--n-cpu-moe -ncmoe", "LLAMA_ARG_N_CPU_MOE"),
    _Option("--cpu-moe -cmoe", "LLAMA_ARG_CPU_MOE", ""),
    _Option("--override-tensor -ot", "LLAMA_ARG_OVERRIDE_TENSOR"),
    _Option("--log-file", "LLAMA_ARG_LOG_FILE"),
    _Option("--log-prompts-dir"),
    _Option("--api-key", "LLAMA_API_KEY"),
    _Option("--api-prefix", "LLAMA_ARG_API_PREFIX"),
    _Option("--api-key-file", "LLAMA_ARG_API_KEY_FILE"),
    _Option("--host", "LLAMA_ARG_HOST"),
    _Option("--port", "LLAMA_ARG_PORT"),
    _Option("--reuse-port", "LLAMA_ARG_REUSE_PORT", ""),
    _Option("--ssl-key-file", "LLAMA_ARG_SSL_KEY_FILE"),
    _Option("--ssl-cert-file", "LLAMA_ARG_SSL_CERT_FILE"),
    _Option("--swa-full", "LLAMA_ARG_SWA_FULL", "", changes_state=True),
    _Option("--flash-attn -fa", "LLAMA_ARG_FLASH_ATTN", changes_state=True),
    _Option("--cache-type-k -ctk", "LLAMA_ARG_CACHE_TYPE_K", changes_state=True),
    _Option("--cache-type-v -ctv", "LLAMA_ARG_CACHE_TYPE_V", changes_state=True),
    _Option("--rope-scaling", "LLAMA_ARG_ROPE_SCALING_TYPE", changes_state=True),
    _Option("--rope-scale", "LLAMA_ARG_ROPE_SCALE", changes_state=True),
    _Option("--rope-freq-base", "LLAMA_ARG_ROPE_FREQ_BASE", changes_state=True),
    _Option("--rope-freq-scale", "LLAMA_ARG_ROPE_FREQ_SCALE", changes_state=True),
    _Option("--yarn-orig-ctx", "LLAMA_ARG_YARN_ORIG_CTX", changes_state=True),
    _Option("--yarn-ext-factor", "LLAMA_ARG_YARN_EXT_FACTOR", changes_state=True),
    _Option("--yarn-attn-factor", "LLAMA_ARG_YARN_ATTN_FACTOR", changes_state=True),
    _Option("--yarn-beta-slow", "LLAMA_ARG_YARN_BETA_SLOW", changes_state=True),
    _Option("--yarn-beta-fast", "LLAMA_ARG_YARN_BETA_FAST", changes_state=True),
    _Option("--override-kv", changes_state=True),
    _Option("--control-vector", changes_state=True),
    _Option("--control-vector-scaled", changes_state=True),
    _Option("--control-vector-layer-range", changes_state=True),
)
_ADDS_UP = ("--spec-type", "--override-tensor", "--override-kv", "--control-vector", "--control-vector-scaled")
_BY_FLAG = {flag: option for option in _OPTIONS for flag in f"{option.flags} {option.opposites or ''}".split()}
_BY_KEY = {flag.lstrip("-"): option for flag, option in _BY_FLAG.items()} | {o.variable: o for o in _OPTIONS}
_Assignment = tuple[str, str]  # an option's name and a value


@dataclass(frozen=True, slots=True)
class ServerSettings:
    """What the user has set, by each option's long flag. A switch has the value "1" or "0"."""

    values: Mapping[str, str] = field(default_factory=dict)
    in_presets: frozenset[str] = frozenset()  # options set for some of a router's models, which a flag would override
    # It serves Vertex AI, through a route that can call any other route inside the server.
    serves_predictions: bool = False

    @classmethod
    def read(
        cls, words: Sequence[str], environment: Mapping[str, str], configs: Iterable[str] = (), presets: str = ""
    ) -> Self:
        """Builds llama-server's settings from its command line, its environment and its INI files' texts (`configs`).

        `presets` is the INI text with a router's settings for each model. Only which options it sets is kept.
        """
        files = (sections.get(name, []) for sections in map(_sections, configs) for name in ("*", "default"))
        values: dict[str, str] = {}
        for name, value in chain(*files, _from_variables(environment), _from_words(words)):
            values[name] = f"{values[name]},{value}" if name in _ADDS_UP and name in values else value
        if serves_predictions := environment.get("AIP_MODE") == "PREDICTION":
            values["--port"] = environment.get(PREDICTION_PORT) or "8080"
        in_presets = frozenset(name for section in _sections(presets).values() for name, _ in section)
        return cls(values, in_presets, serves_predictions)

    def get(self, name: str) -> str | None:
        return self.values.get(_BY_FLAG[name].name)

    def is_set(self, flag: str) -> bool:
        return self.get(flag) is not None or _BY_FLAG[flag].name in self.in_presets

    def under(self, other: "ServerSettings | None") -> "ServerSettings":
        """Returns a copy of these server settings in which each unset option has its value from `other`.

        That is how a model inherits the settings of the llama-server router that starts it.
        """
        return ServerSettings({**(other.values if other else {}), **self.values})

    def shares_pool(self, slot_count: int) -> bool | None:
        """True if these settings give the server several slots that share one KV cache.

        Returns None if the server has another number of slots than the settings give, as behind a wrapper script that
        adds flags.
        """
        asked = self.get("--parallel") or "-1"
        if asked == "-1":
            return True if slot_count == _DEFAULT_SLOTS else None
        return slot_count > 1 and self.get("--kv-unified") == "1" if asked == str(slot_count) else None

    def number(self, name: str, default: float | None = None) -> float | None:
        try:
            value = float(self.get(name) or "")
        except ValueError:
            return default
        return value if math.isfinite(value) else default

    @property
    def has_draft_model(self) -> bool:
        return self.is_set("--spec-draft-model") or self.is_set("--spec-draft-hf")

    @property
    def speculates(self) -> bool:
        return self.has_draft_model or self.get("--spec-type") not in (None, "none")

    @property
    def drafts_only_from_ngrams(self) -> bool:
        """True if the server's speculative decoding takes its draft tokens from n-grams only.

        Any other kind has a cache of its own, which no snapshot holds.
        """
        kinds = self.get("--spec-type") or ""
        return "ngram" in kinds and "draft" not in kinds and not self.has_draft_model

    @property
    def batch(self) -> int:
        batch = self.get("--batch-size") or ""
        return int(batch) if batch.isdecimal() else _DEFAULT_BATCH

    @property
    def ubatch(self) -> int:
        ubatch = self.get("--ubatch-size") or ""
        size = int(ubatch) if ubatch.isdecimal() else _DEFAULT_UBATCH
        return max(1, min(size or self.batch, self.batch))

    @property
    def state_settings(self) -> str:
        """Returns, as one string, the server options that must keep their values for a saved snapshot to stay valid."""
        names = sorted(option.name for option in _OPTIONS if option.changes_state and option.name in self.values)
        return " ".join(f"{name} {self.values[name]}" for name in names)


def without_options(words: Sequence[str], names: Collection[str]) -> list[str]:
    """Returns a llama-server command without the options that `names` lists by long flag, in any of their spellings.

    A built-in preset flag that sets only those options is removed too.
    """
    dropped: set[int] = set()
    for index, word in enumerate(words):
        assigned = {name for name, _ in _from_words([word])}
        if assigned and assigned <= set(names):
            option = _BY_FLAG.get(word.replace("_", "-"))
            dropped |= {index, index + (option is not None and option.opposites is None)}
    return [word for index, word in enumerate(words) if index not in dropped]


def _from_words(words: Sequence[str]) -> Iterator[_Assignment]:
    for index, word in enumerate(words):
        if (flag := word.replace("_", "-")) in PRESETS:
            yield from _from_words(PRESETS[flag].split())
        elif (option := _BY_FLAG.get(flag)) and option.opposites is not None:
            yield option.name, _switch(option, flag, "1")
        elif option:
            yield option.name, " ".join(words[index + 1 : index + (3 if flag == "--control-vector-layer-range" else 2)])


def _from_variables(environment: Mapping[str, str]) -> Iterator[_Assignment]:
    for option in _OPTIONS:
        if option.opposites and option.variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_") in environment:
            yield option.name, "0"
        elif (value := environment.get(option.variable)) is not None:
            yield option.name, value if option.opposites is None else _switch(option, option.name, value)


def _sections(text: str) -> dict[str, list[_Assignment]]:
    """Parses llama-server's INI text, and returns each section's known options as pairs of a flag and a value.

    The pairs are sorted by flag, since the server applies them in that order and not in that of their lines.
    """
    sections: dict[str, dict[str, list[_Assignment]]] = {}
    section = sections.setdefault("default", {})
    for match in filter(None, map(_INI_LINE.match, text.splitlines())):
        if match["key"] is None:
            section = sections[match["section"]] = {}
        elif (flag := f"--{match['key']}") in PRESETS:
            section[flag] = list(_from_words([flag]))
        elif option := _BY_KEY.get(match["key"]):
            value = match["value"].strip()
            value = value if option.opposites is None else _switch(option, match["key"], value)
            section[min(option.flags.split(), key=len)] = [(option.name, value)]
    return {name: [each for flag in sorted(keys) for each in keys[flag]] for name, keys in sections.items()}


def _switch(option: _Option, spelled: str, value: str) -> str:
    is_opposite = spelled.lstrip("-") in (flag.lstrip("-") for flag in (option.opposites or "").split())
    return "1" if (value in ON_WORDS) != is_opposite else "0"
