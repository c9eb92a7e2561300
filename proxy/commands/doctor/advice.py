"""One command line that mends what flags can mend. It never shrinks a context or takes away images."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from proxy.commands.doctor.report import Report
from proxy.llama import Json

_SYNONYMS = {
    "-np": {"--parallel"},
    "--cache-ram": {"-cram"},
    "-kvu": {"--kv-unified", "-no-kvu", "--no-kv-unified"},
    "--no-cache-idle-slots": {"--cache-idle-slots"},
}
_SAVE_FOLDER = "usher-slots"


@dataclass(frozen=True)
class Advice:
    command: str
    flags: list[str]
    notes: list[str]


def advise(report: Report, props: Json, command: Sequence[str]) -> Advice:
    """`command` is the server's own command line, where the doctor started it."""
    flags: dict[str, str | None] = {}
    notes = []
    if report.finding("single-slot"):
        flags |= {"-np": "4", "-kvu": None}
        notes.append("More slots take some more VRAM with a hybrid or sliding-window model.")
    if report.finding("no-slot-saving"):
        flags["--slot-save-path"] = _SAVE_FOLDER
        notes.append(f"Make the folder first: mkdir -m 700 {_SAVE_FOLDER}. Then run the doctor again to test restores.")
    if report.finding("restore-useless"):
        flags["--swa-full"] = None
        notes.append("--swa-full takes more VRAM.")
    if report.has_passed("mmproj-blocks-saving"):
        flags["--cache-ram"] = "0"
        notes.append("--cache-ram 0 is meant for a server behind `usher serve`.")
    else:
        if report.finding("idle-slots-cleared") or report.finding("single-slot"):
            flags["--no-cache-idle-slots"] = None
        notes.append("The RAM cache is left alone, because snapshots are not known to work here.")
    if upgrades := [
        name for name in ("split-batches", "stale-checkpoints", "mmproj-blocks-saving") if report.finding(name)
    ]:
        notes.append(f"It leaves what needs a newer llama.cpp: {', '.join(upgrades)}.")
    if not command:
        command = _as_observed(report, props)
        notes.append("Keep your other flags, such as -ngl, --mmproj and --port: the server does not show them.")
    added = [word for flag, value in flags.items() for word in (flag, value) if word is not None]
    return Advice(shlex.join([*_hide_keys(_without(command, flags)), *added]), added, notes)


def _as_observed(report: Report, props: Json) -> list[str]:
    slots, context = props["total_slots"], props["default_generation_settings"]["n_ctx"]
    if report.finding("shared-pool"):
        layout = ["-c", str(context), "-np", str(slots), "-kvu"]
    elif report.has_passed("shared-pool"):
        layout = ["-c", str(context * slots), "-np", str(slots)]
    else:
        layout = []
    saving = ["--slot-save-path", "DIR"] if report.has_passed("no-slot-saving") else []
    return ["llama-server", "-m", props.get("model_path", "MODEL"), *layout, *saving]


def _without(command: Sequence[str], flags: dict[str, str | None]) -> list[str]:
    takes_value = {
        name: value is not None for flag, value in flags.items() for name in {flag, *_SYNONYMS.get(flag, ())}
    }
    kept, words = [], iter(command)
    for word in words:
        if word not in takes_value:
            kept.append(word)
        elif takes_value[word]:
            next(words, None)
    return kept


def _hide_keys(command: list[str]) -> list[str]:
    """Reports get pasted into bug trackers."""
    before = ["", *command]
    return [
        "KEY" if flag in ("--api-key", "--hf-token", "-hft") else word
        for flag, word in zip(before, command, strict=False)
    ]
