"""Recommends one command line that mends what flags can mend. It never shrinks a context or takes away images."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from policies.flags.recommended import Flags, as_words, recommended_flags
from policies.flags.settings import ServerSettings
from proxy.commands.doctor.report import Report
from proxy.llama.client import Json
from proxy.llama.server_command import ServerCommand

_SAVE_FOLDER = "usher-slots"


@dataclass(frozen=True)
class Advice:
    with_usher: str  # the command under `usher run`, without the flags that `usher run` adds by itself
    command: str  # for a server that is started in another way
    flags: list[str]
    notes: list[str]


def advise(report: Report, props: Json, command: Sequence[str]) -> Advice:
    """Returns the server command lines, with notes, that `usher doctor` recommends for the problems in its report.

    `command` is the server's own command line if the doctor started the server, and is empty otherwise.
    """
    flags: Flags = {}
    notes = []
    server = ServerCommand(command or _as_observed(report, props))
    if report.finding("single-slot") and not command:  # a command has one slot only because the user asked for it
        flags |= {"-np": "4", "-kvu": None}
        notes.append("More slots take some more VRAM with a hybrid or sliding-window model.")
    with_usher = shlex.join(["usher", "run", *_hide_keys(server.words), *as_words(flags)])
    if command:
        flags |= server.flags_to_add(_SAVE_FOLDER, props.get("model_path"))
    else:
        flags |= recommended_flags(ServerSettings.read(server.words, {}), _SAVE_FOLDER)
        notes.append("Keep your other flags, such as -ngl, --mmproj and --port: the server does not show them.")
    if own := as_words({flag: value for flag, value in flags.items() if flag not in ("-np", "-kvu")}):
        folder = ", and make that folder with mode 700" * ("--slot-save-path" in flags)
        notes.append(f"Only if you start the server without `usher run`, add {shlex.join(own)}{folder}.")
    if "--cache-ram" in flags:
        notes.append("With --swa-full the RAM cache gives wrong answers on this model, hence --cache-ram 0.")
    if upgrades := [
        name for name in ("split-batches", "stale-checkpoints", "mmproj-blocks-saving") if report.finding(name)
    ]:
        notes.append(f"It leaves what needs a newer llama.cpp: {', '.join(upgrades)}.")
    added = as_words(flags)
    return Advice(with_usher, shlex.join([*_hide_keys(server.words), *added]), added, notes)


def _as_observed(report: Report, props: Json) -> list[str]:
    slots, context = props["total_slots"], props["default_generation_settings"]["n_ctx"]
    if slots == 1:
        layout = ["-c", str(context)]
    elif report.finding("shared-pool"):
        layout = ["-c", str(context), "-np", str(slots), "-kvu"]
    elif report.has_passed("shared-pool"):
        layout = ["-c", str(context * slots), "-np", str(slots)]
    else:
        layout = []
    saving = ["--slot-save-path", "DIR"] if report.has_passed("no-slot-saving") else []
    return ["llama-server", "-m", props.get("model_path", "MODEL"), *layout, *saving]


def _hide_keys(command: list[str]) -> list[str]:
    """Replaces the API key and the Hugging Face token in a command with KEY, since reports get pasted in public."""
    before = ["", *command]
    return [
        "KEY" if flag in ("--api-key", "--hf-token", "-hft") else word
        for flag, word in zip(before, command, strict=False)
    ]
