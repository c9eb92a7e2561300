"""The settings that a search may change, as read from a command and as written back into it."""

from dataclasses import dataclass, fields, replace
from typing import Self

from policies.flags.recommended import Flags, as_words
from policies.flags.settings import OFF_WORDS, ON_WORDS, ServerSettings
from proxy.commands.tune.ngrams import MOD, SIMPLE, Ngrams
from proxy.llama.server_command import ServerCommand

MTP = "draft-mtp"
DEFAULT_MARGIN_MIB = 1024
_PLACING = ("--fit", "--fit-target", "--n-gpu-layers", "--n-cpu-moe", "--cpu-moe", "--override-tensor")
_SWITCHED = dict.fromkeys(ON_WORDS, "on") | dict.fromkeys(OFF_WORDS, "off")
_DRAFT_MODEL = ("--spec-draft-model", "--spec-draft-hf")
# The flags of each drafter's match, length and shortest draft, with the server's defaults.
_NGRAM_FLAGS = {
    SIMPLE: {"--spec-ngram-simple-size-n": 12, "--spec-ngram-simple-size-m": 48},
    MOD: {"--spec-ngram-mod-n-match": 24, "--spec-ngram-mod-n-max": 64, "--spec-ngram-mod-n-min": 48},
}


@dataclass(frozen=True, slots=True)
class Draft:
    """Speculation whose acceptance has to be measured, since it does not follow from the text alone."""

    kinds: tuple[str, ...]
    has_model: bool
    length: int


@dataclass(frozen=True, slots=True)
class Placement:
    """The flags that decide what lies on the GPU."""

    flags: frozenset[tuple[str, str]] = frozenset()

    def get(self, flag: str) -> str | None:
        return dict(self.flags).get(flag)

    def number(self, flag: str) -> int | None:
        return int(value) if (value := self.get(flag) or "").isdecimal() else None

    def having(self, flag: str, value: int) -> "Placement":
        return Placement(frozenset((dict(self.flags) | {flag: str(value)}).items()))

    @property
    def is_fitted(self) -> bool:
        """True if these flags let the server decide itself which weights go on the GPU.

        Any placement flag other than `--fit-target` or `--fit on` stops that.
        """
        return all(flag == "--fit-target" or (flag, value) == ("--fit", "on") for flag, value in self.flags)

    def needs_no_more_than(self, other: "Placement") -> bool:
        """Tells whether these GPU placement flags are known to put no more on the GPU than the flags `other` do."""
        differing = {flag for flag, _ in self.flags ^ other.flags}
        if differing == {"--fit-target"} and self.is_fitted:
            ours, theirs = (each.number("--fit-target") or DEFAULT_MARGIN_MIB for each in (self, other))
            return ours >= theirs
        for flag, sign in (("--n-gpu-layers", 1), ("--n-cpu-moe", -1)):
            mine, others = self.number(flag), other.number(flag)
            if differing == {flag} and mine is not None and others is not None:
                return sign * mine <= sign * others
        return not differing


@dataclass(frozen=True, slots=True)
class Setup:
    threads: int | None
    batch_threads: int | None
    ubatch: int
    flash_attention: str
    placement: Placement
    draft: Draft | None
    ngrams: Ngrams | None

    @classmethod
    def of(cls, command: ServerCommand) -> Self:
        given = command.settings
        threads, batch_threads = (max(0, int(given.number(f) or 0)) or None for f in ("--threads", "--threads-batch"))
        placement = Placement(frozenset((flag, value) for flag in _PLACING if (value := given.get(flag)) is not None))
        flash_attention = _SWITCHED.get(given.get("--flash-attn") or "", "auto")
        return cls(threads, batch_threads, given.ubatch, flash_attention, placement, *_speculation(command))

    def with_value(self, name: str, value: object) -> "Setup":
        return replace(self, **{name: value})  # type: ignore[arg-type]

    def changes_from(self, other: "Setup") -> list[str]:
        return [each.name for each in fields(self) if getattr(self, each.name) != getattr(other, each.name)]

    @property
    def timed_as(self) -> "Setup":
        """A copy of these server flags without the n-gram match length and shortest draft, as a key for their timings.

        Sets of flags with the same key share their timed runs, since those two numbers do not change what a step costs.
        """
        return replace(self, ngrams=self.ngrams and replace(self.ngrams, match=0, shortest=0))

    @property
    def longest_draft(self) -> int:
        return max((each.length for each in (self.draft, self.ngrams) if each), default=0)

    def needs_no_more_than(self, other: "Setup") -> bool:
        """Tells whether these server flags are known to need no more memory than the flags `other` do.

        Threads and n-gram speculation are ignored, since they take no memory to speak of.
        """
        is_same_kind = self.draft and other.draft and replace(self.draft, length=other.draft.length) == other.draft
        drafts_less = not self.draft or bool(is_same_kind and other.draft and self.draft.length <= other.draft.length)
        is_alike = self.flash_attention == other.flash_attention and self.placement.needs_no_more_than(other.placement)
        return is_alike and drafts_less and self.ubatch <= other.ubatch

    def applied_to(self, command: ServerCommand, context_flags: Flags) -> ServerCommand:
        """Returns the server command with its flags edited to match these settings, and with `context_flags` added.

        The flags of a setting that is unchanged stay as they were typed.
        """
        removed: set[str] = set()
        added = dict(context_flags)
        for name in self.changes_from(original := Setup.of(command)):
            removed.update(self._replaced_by(name))
            added |= self._flags_of(name, command.settings)
        kept = {flag for flag, _ in self.placement.flags & original.placement.flags}  # their order matters
        return command.edited(removed - kept, {flag: value for flag, value in added.items() if flag not in kept})

    def describe(self, name: str) -> str:
        """Returns the setting `name` as text: its server flags, or words such as "no drafts" if it needs none."""
        alone = replace(self, **{"draft" if name == "ngrams" else "ngrams": None})  # type: ignore[arg-type]
        is_off = name in ("draft", "ngrams") and getattr(self, name) is None
        flags = {} if is_off else alone._flags_of(name, ServerSettings({"--batch-size": str(self.ubatch)}))
        nothing = {"draft": "no drafts", "ngrams": "no n-gram drafts", "placement": "placement by --fit"}
        return " ".join(as_words(flags)) or nothing[name]

    def _replaced_by(self, name: str) -> tuple[str, ...]:
        if name == "draft":
            return "--spec-type", "--spec-draft-n-max", *(() if self.draft and self.draft.has_model else _DRAFT_MODEL)
        if name == "ngrams":
            return "--spec-type", *_NGRAM_FLAGS[SIMPLE], *_NGRAM_FLAGS[MOD]
        return _PLACING if name == "placement" else ()

    def _flags_of(self, name: str, given: ServerSettings) -> Flags:
        kinds = [*(self.draft.kinds if self.draft else ()), *([self.ngrams.kind] if self.ngrams else ())]
        flags: Flags = {"--spec-type": ",".join(kinds)} if kinds and name in ("draft", "ngrams") else {}
        if name == "draft" and self.draft:
            flags["--spec-draft-n-max"] = str(self.draft.length)
        elif name == "ngrams" and (ngrams := self.ngrams):
            values = map(str, (ngrams.match, ngrams.length, ngrams.shortest))
            flags |= dict(zip(_NGRAM_FLAGS[ngrams.kind], values, strict=False))
        elif name == "placement":
            flags |= {flag: None if flag == "--cpu-moe" else value for flag, value in sorted(self.placement.flags)}
        elif name == "ubatch":
            flags["--ubatch-size"] = str(self.ubatch)
            flags |= {"--batch-size": str(self.ubatch)} if given.batch < self.ubatch else {}
        elif name in ("threads", "batch_threads", "flash_attention"):
            flag = {"threads": "--threads", "batch_threads": "--threads-batch"}.get(name, "--flash-attn")
            flags[flag] = str(getattr(self, name))
        return flags


def _speculation(command: ServerCommand) -> tuple[Draft | None, Ngrams | None]:
    """Reads a server command's speculative decoding flags, and returns its draft settings and its n-gram settings.

    Either may be None. The n-gram settings are for the one kind whose accepted tokens can be simulated from a text. All
    other kinds go into the draft settings, since theirs have to be measured.
    """
    given = command.settings
    kinds = [kind for kind in dict.fromkeys(command.values("--spec-type")) if kind != "none"]
    length = int(given.number("--spec-draft-n-max", command.default_of("--spec-draft-n-max")) or 0)
    ngram_kinds, ngrams = [kind for kind in kinds if kind.startswith("ngram")], None
    if len(ngram_kinds) == 1 and (flags := _NGRAM_FLAGS.get(ngram_kinds[0])):
        match, longest, *shortest = (int(given.number(flag, default) or 0) for flag, default in flags.items())
        # A trial tells the two kinds' steps apart by the length of their drafts.
        if longest > length or not (len(kinds) > 1 or given.has_draft_model):
            ngrams = Ngrams(ngram_kinds[0], max(1, match), longest, shortest[0] if shortest else match)
            kinds.remove(ngrams.kind)
    return Draft(tuple(kinds), given.has_draft_model, length) if kinds or given.has_draft_model else None, ngrams
