"""Exact statistics for small counts of failures, where the normal approximation is useless."""

import math


def confidence_interval(failures: int, runs: int) -> tuple[float, float]:
    """Returns the 95% Clopper-Pearson interval of the failure rate."""
    return _lower_bound(failures, runs), 1 - _lower_bound(runs - failures, runs)


def _lower_bound(failures: int, runs: int) -> float:
    """Returns the failure rate at which this many failures or more have a chance of 2.5%."""
    low, high = 0.0, 1.0
    for _ in range(40 if failures else 0):
        rate = (low + high) / 2
        tail = sum(
            math.exp(_log_choose(runs, k) + k * math.log(rate) + (runs - k) * math.log1p(-rate))
            for k in range(failures, runs + 1)
        )
        low, high = (rate, high) if tail < 0.025 else (low, rate)
    return low


def chance_of_difference(failures_a: int, runs_a: int, failures_b: int, runs_b: int) -> float:
    """Returns the two-sided p-value of Fisher's exact test for two failure rates."""
    failures = failures_a + failures_b
    ways = [math.comb(runs_a, k) * math.comb(runs_b, failures - k) for k in range(failures + 1)]
    return sum(count for count in ways if count <= ways[failures_a]) / sum(ways)


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
