"""Compares answers by their first token's log-probabilities, a far sharper test of sameness than greedy text."""

import math
from dataclasses import dataclass

from proxy.commands.doctor.report import Inconclusive
from proxy.llama.client import Json

# Rounding moves unlikely tokens most, and they never decide an answer.
_LIKELY = math.log(0.05)


@dataclass(frozen=True)
class Answer:
    logprobs: dict[int, float]
    reused_tokens: int = 0

    @classmethod
    def parse(cls, reply: Json) -> "Answer":
        if not reply.get("completion_probabilities"):
            raise Inconclusive("the server returned no log-probabilities")
        first = reply["completion_probabilities"][0]
        # JSON has no NaN, so the server writes null.
        logprobs = {
            token["id"]: math.nan if token["logprob"] is None else token["logprob"]
            for token in first["top_logprobs"] or [first]
        }
        if first["logprob"] is None:
            logprobs[first["id"]] = math.nan
        return cls(logprobs, reply["timings"]["cache_n"])

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.logprobs.values()))

    def distance(self, other: "Answer") -> float:
        """Returns how far two answers differ: the largest gap between their log-probabilities for the first token.

        Only the candidate tokens that either answer finds likely are compared.
        """
        return max(self._drop_in(other), other._drop_in(self))

    def _drop_in(self, other: "Answer") -> float:
        likely = min(_LIKELY, max(self.logprobs.values()))
        unlisted = min(other.logprobs.values())  # a token outside the list is at most this likely
        return max(
            abs(value - other.logprobs.get(token, unlisted))
            for token, value in self.logprobs.items()
            if value >= likely
        )
