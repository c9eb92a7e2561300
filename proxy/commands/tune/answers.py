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
_PIECE_TOKENS = 6  # of the other batching; back ends use other kernels for so few
_TOP_TOKENS = 20
_MARGIN = 3  # times the distance that batching alone makes, since one measurement of that is rough
# A CPU gives the same bits for any batch, while another kernel's rounding moves 3 to 4% on SmolLM2-135M in 8 bits.
# A cache of 4 bits, which does change answers, moves 6 to 10% there.
_LEAST_TOLERANCE = 0.05


@dataclass(frozen=True, slots=True)
class Answers:
    """The likeliest next tokens under the user's own command, at several places in one test text, `probe`."""

    probe: Sequence[int]
    expected: Sequence[Logprobs]
    tolerance: float

    @classmethod
    async def record(cls, llama: Llama, probe: Sequence[int]) -> Self:
        in_pieces = await _in_steps(llama, probe, (*range(_PIECE_TOKENS, _ENDS[0], _PIECE_TOKENS), *_ENDS))
        expected = await _in_steps(llama, probe)
        return cls(probe, expected, max(_LEAST_TOLERANCE, _MARGIN * _distance(in_pieces[-len(_ENDS) :], expected)))

    async def check(self, llama: Llama) -> None:
        """Raises Dropped if this server's next-token probabilities are too far from those of the user's own command.

        They are compared at several places in a fixed test text, which stays in the server's slot afterwards.
        """
        if (distance := _distance(await _in_steps(llama, self.probe), self.expected)) > self.tolerance:
            moved = f"{distance:.0%} of the next token's probability, where batching allows {self.tolerance:.0%}"
            raise Dropped(f"it changes the answers: it moves {moved}")


async def next_tokens(llama: Llama, prompt: Sequence[int], *, reuses: bool = True) -> Logprobs:
    """Asks the server for the likeliest next tokens after a prompt, and returns their log-probabilities.

    If any is NaN it raises Dropped, which rules out the server flags under test.
    """
    result = await llama.prefill(list(prompt), 0, {"n_probs": _TOP_TOKENS, "cache_prompt": reuses})
    if result.has_nan:
        raise Dropped("it gives NaN")
    return result.finite_logprobs


async def _in_steps(llama: Llama, probe: Sequence[int], ends: Sequence[int] = _ENDS) -> list[Logprobs]:
    return [await next_tokens(llama, probe[:end], reuses=end != ends[0]) for end in ends]


def _distance(ours: Sequence[Logprobs], theirs: Sequence[Logprobs]) -> float:
    """Returns how far two lists of next-token distributions differ, as their mean total variation distance."""
    return fmean(
        sum(abs(math.exp(a.get(token, -math.inf)) - math.exp(b.get(token, -math.inf))) for token in {*a, *b}) / 2
        for a, b in zip(ours, theirs, strict=True)
    )
