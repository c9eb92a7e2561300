"""Reads a server's log. This module has the findings that need `-lv 4`, and `log_turns` has the others."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from proxy.commands.doctor.checks.batches import SPLIT_FIX
from proxy.commands.doctor.checks.swaps import SLOW_SWAP_S, SWAP_FIX
from proxy.commands.doctor.log_turns import Turns
from proxy.commands.doctor.report import DoctorError, Finding, NotChecked, Outcome, Passed, Report

_SERVER_LINE = re.compile(r"\b(?:srv|slot)\s+[\w()]+:|\bllama_(?:context|model_loader):")
_SLOT = re.compile(r"\bid\s+(\d+) \| task (\d+) \|")
_UPDATE = re.compile(r"prompt cache update took\s+(\d+(?:[.,]\d+)?) ms")
_UBATCH = re.compile(r"\bn_ubatch\s+=\s+(\d+)")
# Lines printed once per batch, each with a running count of tokens.
_POSITIONS = (
    re.compile(r"n_tokens = (\d+), memory_seq_rm"),
    re.compile(r"prompt processing, n_tokens =\s+(\d+)"),
    re.compile(r"prompt processing progress, n_(?:tokens|past) = (\d+)"),
)
# Every build prints these at the level of the cache lines, or at a more verbose one.
_DETAILED = re.compile(
    r"prompt cache is (?:en|dis)abled|updating prompt cache|new prompt, n_ctx_slot|created context checkpoint"
)
_TINY_CHUNKS = 6  # checkpoints account for up to three short chunks in a sound prompt
_DEFAULT_UBATCH = 512
_NEEDS_DETAIL = "the log has no such lines; newer builds print them only with -lv 4"


@dataclass
class _Prompt:
    line: int
    ubatch: int | None
    positions: tuple[list[int], ...] = field(default_factory=lambda: tuple([] for _ in _POSITIONS))

    @property
    def chunks(self) -> list[int]:
        fullest = max(self.positions, key=len)
        return [after - before for before, after in pairwise(fullest) if after > before]


@dataclass
class _Evidence:
    is_server_log: bool = False
    is_detailed: bool = False
    prompts: list[_Prompt] = field(default_factory=list)
    updates: list[tuple[float, int]] = field(default_factory=list)  # seconds and line
    forced_lines: list[int] = field(default_factory=list)
    turns: Turns = field(default_factory=Turns)


def read_log(lines: Iterable[tuple[int, str]], ubatch: int | None) -> Report:
    evidence = _collect(lines)
    if not evidence.is_server_log:
        raise DoctorError(
            "This is not a llama-server log: no line of the server's was found. It writes them to stderr."
        )
    report = Report()
    for outcome in (_cache_updates(evidence), _forced_reprocessing(evidence), _chunks(evidence, ubatch)):
        report.add(outcome)
    for outcome in evidence.turns.outcomes():
        report.add(outcome)
    return report


def _collect(lines: Iterable[tuple[int, str]]) -> _Evidence:
    evidence, ubatch = _Evidence(), None
    running: dict[tuple[str, ...], _Prompt] = {}
    for number, line in lines:
        evidence.turns.read(number, line)
        if match := _UPDATE.search(line):
            evidence.updates.append((float(match[1].replace(",", ".")) / 1e3, number))
        elif "forcing full prompt re-processing" in line:
            evidence.forced_lines.append(number)
        elif not _SERVER_LINE.search(line):
            continue
        evidence.is_server_log = True
        evidence.is_detailed = evidence.is_detailed or bool(_DETAILED.search(line))
        if match := _UBATCH.search(line):
            ubatch = int(match[1])
        if match := _SLOT.search(line):
            # Task ids start again when the server does.
            if match.groups() not in running or "processing task" in line:
                running[match.groups()] = _Prompt(number, ubatch)
                evidence.prompts.append(running[match.groups()])
            for pattern, positions in zip(_POSITIONS, running[match.groups()].positions, strict=True):
                positions.extend(map(int, pattern.findall(line)))
    return evidence


def _blind_spot(evidence: _Evidence) -> str | None:
    if not evidence.is_detailed and not evidence.updates:
        return _NEEDS_DETAIL
    return None if evidence.prompts else "the log holds no request"


def _cache_updates(evidence: _Evidence) -> Outcome:
    if not evidence.updates:
        reason = _blind_spot(evidence)
        return NotChecked("slow-cache-update", reason) if reason else Passed("slow-cache-update", "No cache update.")
    slow = [seconds for seconds, _ in evidence.updates if seconds >= SLOW_SWAP_S]
    worst_s, line = max(evidence.updates)
    measurement = {"updates": len(evidence.updates), "slow_updates": len(slow), "worst_s": worst_s, "worst_line": line}
    summary = (
        f"{len(slow)} of {len(evidence.updates)} prompt cache updates took {SLOW_SWAP_S} s or more. "
        f"The longest took {worst_s:.3f} s (line {line})."
    )
    if not slow:
        return Passed("slow-cache-update", summary, measurement)
    summary += f" The slow ones froze every stream for {sum(slow):.1f} s in all."
    return Finding("slow-cache-update", "slow", summary, SWAP_FIX, measurement, sum(slow))


def _forced_reprocessing(evidence: _Evidence) -> Outcome:
    lines = evidence.forced_lines
    if not lines:
        reason = _blind_spot(evidence)
        return NotChecked("forced-reprocessing", reason) if reason else Passed("forced-reprocessing", "Never forced.")
    measurement = {"count": len(lines), "first_line": lines[0]}
    costs = [turn.prefill_s for line in lines if (turn := evidence.turns.running_at(line))]
    seconds = sum(costs) if costs else None
    summary = (
        f"{len(lines)} of {max(len(lines), len(evidence.prompts))} prompts were processed again from the start for "
        f"lack of a checkpoint (first at line {lines[0]}). Where a new conversation began, that is harmless."
    )
    fix = (
        "Start the server with `usher run`, and keep the start of the prompt unchanged. "
        "For a hybrid or sliding-window model, also raise --ctx-checkpoints."
    )
    return Finding("forced-reprocessing", "slow", summary, fix, measurement, seconds)


def _chunks(evidence: _Evidence, given_ubatch: int | None) -> Outcome:
    def ubatch(prompt: _Prompt) -> int:
        return given_ubatch or prompt.ubatch or _DEFAULT_UBATCH

    def tiny(prompt: _Prompt) -> list[int]:
        return [chunk for chunk in prompt.chunks if chunk <= ubatch(prompt) // 4]

    split = [prompt for prompt in evidence.prompts if len(tiny(prompt)) >= _TINY_CHUNKS]
    if not split:
        # Without -lv 4 only the batches after a prompt's third second are logged, and a few of those prove nothing.
        shown = [p for p in evidence.prompts if p.positions[0] or p.positions[2] or len(p.chunks) >= _TINY_CHUNKS]
        if not shown:
            return NotChecked(
                "split-batches", "the log shows too few prompt chunks; every one is printed only with -lv 4"
            )
        summary = f"None of the {len(shown)} prompts whose chunks are logged was cut into many small ones."
        return Passed("split-batches", summary, {"prompts": len(shown)})
    worst = max(split, key=lambda prompt: len(tiny(prompt)))
    chunks, typical = len(tiny(worst)), round(median(tiny(worst)))
    assumed = "" if given_ubatch or worst.ubatch else " (assumed: the log does not say; see --ubatch)"
    summary = (
        f"Prompts cut into chunks far below the ubatch size of {ubatch(worst)}{assumed}: {len(split)}. "
        f"The worst (line {worst.line}) had {chunks} chunks of about {typical} tokens."
    )
    measurement = {
        "prompts": len(split),
        "small_chunks": chunks,
        "median_chunk_tokens": typical,
        "ubatch": ubatch(worst),
    }
    return Finding("split-batches", "slow", summary, SPLIT_FIX, measurement)
