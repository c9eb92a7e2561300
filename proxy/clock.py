"""Seconds since the epoch that never jump, so that one clock serves durations and stored times."""

import time

_OFFSET = time.time() - time.monotonic()


def now() -> float:
    return time.monotonic() + _OFFSET
