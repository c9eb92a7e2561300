"""Checks that a setup computes what the original does, as far as the original's own batching allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from policies.records import Logprobs
from proxy.commands.tune.launcher import Dropped
from proxy.llama.client import Llama

PROBE_TOKENS = 64
_ENDS = (48, 49, 50, 58, PROBE_TOKENS)  # so that batches and single tokens are both computed
_TOP_TOKENS = 20
_MARGIN = 3  # times the distance that batching alone makes, since one measurement of that is rough
_LEAST_TOLERANCE = 0.02  # some back ends give the same bits for any batch, and other kernels still round otherwise


@dataclass(frozen=True, slots=True)
class Answers:
    """The original's likeliest next tokens at several places in one text."""

    probe: Sequence[int]
    expected: Sequence[Logprobs]
    tolerance: float

    @classmethod
    async def record(cls, llama: Llama, probe: Sequence[int]) -> Self:
        whole = [await next_tokens(llama, probe[:end], reuses=False) for end in _ENDS[1:]]
        in_steps = await _in_steps(llama, probe)
        return cls(probe, in_steps, max(_LEAST_TOLERANCE, _MARGIN * _distance(whole, in_steps[1:])))

    async def check(self, llama: Llama) -> None:
        """Leaves the probe in the slot. Raises Dropped if the answers have moved."""
        if (distance := _distance(await _in_steps(llama, self.probe), self.expected)) > self.tolerance:
            moved = f"{distance:.0%} of the next token's probability, where batching allows {self.tolerance:.0%}"
            raise Dropped(f"it changes the answers: it moves {moved}")


async def next_tokens(llama: Llama, prompt: Sequence[int], *, reuses: bool = True) -> Logprobs:
    """Returns the likeliest tokens after a prompt. Raises Dropped for NaN."""
    result = await llama.prefill(list(prompt), 0, {"n_probs": _TOP_TOKENS, "cache_prompt": reuses})
    if result.has_nan:
        raise Dropped("it gives NaN")
    return result.finite_logprobs


async def _in_steps(llama: Llama, probe: Sequence[int]) -> list[Logprobs]:
    return [await next_tokens(llama, probe[:end], reuses=end != _ENDS[0]) for end in _ENDS]


def _distance(ours: Sequence[Logprobs], theirs: Sequence[Logprobs]) -> float:
    """Returns the mean share of the probability that has moved to other tokens."""
    return fmean(
        sum(abs(math.exp(a.get(token, -math.inf)) - math.exp(b.get(token, -math.inf))) for token in {*a, *b}) / 2
        for a, b in zip(ours, theirs, strict=True)
    )
