"""A clock in seconds since the epoch that never jumps, so that it serves both durations and stored times."""

import time

_OFFSET = time.time() - time.monotonic()


def now() -> float:
    return time.monotonic() + _OFFSET
