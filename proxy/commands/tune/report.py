"""The result of a run, in words and as JSON."""

import shlex
import subprocess
import sys
from collections.abc import Iterator

from proxy.commands.tune.tuner import Result
from proxy.llama.client import Json

_NOTABLE_RATIO = 0.8  # a command is not called good while a gain of this size is still possible


def as_json(result: Result) -> Json:
    return {
        "command": list(result.command),
        "wait_ratio": round(result.wait_ratio, 4),
        "interval": [round(bound, 4) for bound in result.interval] if result.interval and result.changes else None,
        "changes": [{"flags": flags, "wait_ratio": round(factor, 4)} for flags, factor in result.changes],
        "holds_context": result.holds_context,
        "untried": list(result.untried),
        "dropped": [{"flags": flags, "why": why} for flags, why in result.dropped],
        "work": result.work,
        "trials": result.trials,
    }


def in_words(result: Result) -> Iterator[str]:
    yield f"Judged by {result.work}, in {result.trials} trials."
    for flags, why in result.dropped:
        yield f"Dropped {flags}: {why}"
    if result.untried:
        yield f"There was no time for all values of: {', '.join(result.untried).replace('_', '-')}. Raise --minutes."
    bounds = " to ".join(f"{bound:.2f}" for bound in result.interval or ())
    if not result.changes:
        if result.unproven:
            yield f"With {', '.join(result.unproven)} the wait is {bounds} of yours: too small or too unsure a gain."
        if result.unproven and result.interval and result.interval[0] < _NOTABLE_RATIO:
            yield "Nothing faster has been confirmed. A longer run, or a quieter machine, would settle it."
        else:
            yield (
                "Nothing faster has been found." if result.untried else "Your command is good. Nothing needs to change."
            )
        return
    yield "\nWhat each change gained in the search, which is rougher than the total below:"
    for flags, factor in result.changes:
        yield f"  {factor:.2f} of the wait  {flags}"
    yield ""
    certainty = f"{bounds}, with 95% confidence" if bounds else "the search's own figure, which was not confirmed"
    yield f"Expected wait: {result.wait_ratio:.2f} of your command's ({certainty})."
    if not result.holds_context:
        yield "It has not been tested at the full context, and may run out of memory there."
    yield ""
    yield subprocess.list2cmdline(result.command) if sys.platform == "win32" else shlex.join(result.command)
