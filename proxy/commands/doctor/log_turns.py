"""Finds repeated prefill and overflows in the lines that a server prints for every request, at any verbosity."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from proxy.commands.doctor.report import Finding, NotChecked, Outcome, Passed

_NUMBER = r"(\d+(?:[.,]\d+)?)"
_SLOT = re.compile(r"(?:\[(\d+)\] .*)?\bid\s+(\d+) \| task -?\d+ \|")  # a router puts each model's port first
_SIMILARITY = re.compile(rf"sim_best = {_NUMBER}")
_KEPT = re.compile(rf"f_keep = {_NUMBER}")
_TIMING = re.compile(rf"(prompt )?eval time =\s+{_NUMBER} ms /\s+(\d+) tokens")
_HELD = re.compile(r"stop processing: n_(?:tokens|past) = (\d+)")
_OVERFLOW = re.compile(r"send_error.*(exceeds the available context size|Context size has been exceeded)")
_FEW_TOKENS, _ROUNDING = 64, 0.001  # the log gives the shares to three places
_RUN = "Start the server with `usher run`, which"


@dataclass
class _Turn:
    line: int
    last_line: int = 0
    held_before: int = 0  # the tokens that its slot held before this turn
    similarity: float | None = None  # the share of its prompt that the slot held, if it was picked for that
    kept: float = 0.0  # the share of its slot's tokens that its prompt had in common with them
    prefilled: int = 0
    prefill_s: float = 0.0
    generated: int = 0
    size: int = 0  # the tokens of its prompt, known once the turn has ended

    @property
    def reused(self) -> int:
        return max(0, self.size - self.prefilled)

    @property
    def shared(self) -> int:
        return round((self.similarity or 0) * self.size)

    @property
    def noise_tokens(self) -> float:
        return _FEW_TOKENS + _ROUNDING * self.size

    def changed(self) -> int:
        """Returns how many of its slot's cached tokens a logged request lost because its prompt differs from them.

        The count is at most the number of prompt tokens after the first difference. It is 0 unless the server chose the
        slot for its similarity to the prompt, and also if the server then found more of the prompt in its RAM cache.
        """
        if self.similarity is None or self.reused > self.shared + self.noise_tokens:
            return 0
        held = self.held_before or (round(self.shared / self.kept) if self.kept else 0)  # a log can start midway
        return min(held, self.size) - max(self.shared, self.reused)

    def rolled_back(self) -> int:
        """Returns how many tokens of a logged request were prefilled although its slot held those same tokens."""
        return self.shared - self.reused

    def cold(self) -> int:
        """Returns a logged request's prefilled tokens if no slot or RAM cache held much of its prompt, and else 0."""
        return self.prefilled if self.similarity is None and 2 * self.reused < self.size else 0


# Each kind of repeated prefill: its tokens in a turn, its id, what happened, the fix, and the words for a clean log.
_KINDS: tuple[tuple[Callable[[_Turn], int], str, str, str, str], ...] = (
    (
        _Turn.changed,
        "deep-rollbacks",
        "parted from what their slot held, after an edit or as another conversation, and were prefilled from there",
        f"{_RUN} names each cause, and prefills dropped thoughts and compactions while you read.",
        "No prompt changed much of what its slot held.",
    ),
    (
        _Turn.rolled_back,
        "missing-checkpoints",
        "prefilled tokens that their slot held, for lack of a checkpoint or because the client turned caching off",
        f"{_RUN} saves shared prefixes. If a hybrid or sliding-window model is hit in long conversations, "
        "also raise --ctx-checkpoints.",
        "Every prompt reused what its slot held of it.",
    ),
    (
        _Turn.cold,
        "cold-prompts",
        "found little in any cache. That is harmless only for a conversation's first prompt",
        f"{_RUN} keeps conversations and shared prefixes on disk, across restarts too.",
        "No long prompt started from an empty cache.",
    ),
)


class Turns:
    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._running: dict[tuple[str, ...], _Turn] = {}  # by slot
        self._held: dict[tuple[str, ...], int] = {}
        self._slot: tuple[str, ...] = ()  # older builds print a turn's timings on lines that name no slot
        self._overflows: list[int] = []
        self._untimed = 0  # requests that were cancelled or failed, for which the server logs no timings

    def read(self, number: int, line: str) -> None:
        if _OVERFLOW.search(line):
            self._overflows.append(number)
        if match := _SLOT.search(line):
            self._slot = match.groups()
        if "selected slot by" in line:
            turn = self._running[self._slot] = _Turn(number, held_before=self._held.get(self._slot, 0))
            if match := _SIMILARITY.search(line):
                turn.similarity = _float(match[1])
            if match := _KEPT.search(line):
                turn.kept = _float(match[1])
        elif "processing task" in line:
            self._running.setdefault(self._slot, _Turn(number))
        elif (match := _TIMING.search(line)) and (running := self._running.get(self._slot)):
            if match[1]:
                running.prefill_s, running.prefilled = _float(match[2]) / 1e3, int(match[3])
            else:
                running.generated = int(match[3])
        elif match := _HELD.search(line):
            self._held[self._slot] = int(match[1])
            if (ended := self._running.pop(self._slot, None)) and ended.prefilled:
                ended.size, ended.last_line = int(match[1]) - max(0, ended.generated - 1), number
                self._turns.append(ended)
            elif ended:
                self._untimed += 1

    def running_at(self, line: int) -> _Turn | None:
        """Returns the request that was running at this line of the server's log, or None.

        If several were, it returns the one that ended last.
        """
        return next((turn for turn in reversed(self._turns) if turn.line <= line <= turn.last_line), None)

    def outcomes(self) -> Iterator[Outcome]:
        all_s = sum(turn.prefill_s for turn in self._turns)
        left_out = f"{self._untimed} requests ended early, and the log does not say what they prefilled"
        for tokens_of, name, happened, fix, all_well in _KINDS:
            hit = [turn for turn in self._turns if tokens_of(turn) > turn.noise_tokens]
            if not hit and self._untimed:
                yield NotChecked(name, f"{left_out}; the {len(self._turns)} that finished show no sign of this")
                continue
            if not hit:
                yield Passed(name, all_well) if self._turns else NotChecked(name, "the log holds no finished request")
                continue
            costs = [(turn.prefill_s * min(1, tokens_of(turn) / turn.prefilled), turn.line) for turn in hit]
            seconds, tokens, (worst_s, line) = sum(cost for cost, _ in costs), sum(map(tokens_of, hit)), max(costs)
            summary = (
                f"{len(hit)} of {len(self._turns)} prompts {happened}. That took {seconds:,.1f} s of the "
                f"{all_s:,.1f} s of prefill, for {tokens:,} tokens. The worst took {worst_s:,.1f} s (line {line})."
            ) + f" Another {left_out}." * bool(self._untimed)
            measurement = {"count": len(hit), "tokens": tokens, "worst_s": worst_s, "worst_line": line}
            yield Finding(name, "note" if tokens_of is _Turn.cold else "slow", summary, fix, measurement, seconds)
        yield self._overflow_outcome()

    def _overflow_outcome(self) -> Outcome:
        name, lines = "context-overflows", self._overflows
        if not lines:
            why = "the log holds no finished request"
            return Passed(name, "No request overflowed the context.") if self._turns else NotChecked(name, why)
        summary = f"{len(lines)} requests failed because the context was full (first at line {lines[0]})."
        fix = (
            "Tell the agent the real context size, as `usher connect` does, or raise --ctx-size. "
            "Where several slots share the context, `usher run` admits only what fits."
        )
        return Finding(name, "slow", summary, fix, {"count": len(lines), "first_line": lines[0]})


def _float(text: str) -> float:
    return float(text.replace(",", "."))
