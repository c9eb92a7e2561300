"""The one experiment that the proxy makes, only where slots can be saved: three prompts that prefill 21 to 39 tokens."""

from policies.prompts import CHECKPOINT_DISTANCE
from policies.traits import Rewind

_TOKENS = list(range(1000, 1020))
# The second extends the first; the third parts from the second two tokens before its end.
PROMPTS = (_TOKENS[:8], _TOKENS, [*_TOKENS[:-2], 999])
_TOLERANCE = 0.03  # batching alone moves a log-probability by less

Canary = dict[int, float]


def rewind_from(reused_tokens: int) -> Rewind:
    """`reused_tokens` is that of the last prompt."""
    if reused_tokens == len(PROMPTS[-1]) - 1:
        return Rewind.ANYWHERE
    if reused_tokens >= len(PROMPTS[1]) - CHECKPOINT_DISTANCE:
        return Rewind.CHECKPOINTS
    return Rewind.MARKS if reused_tokens else Rewind.NEVER


def is_same_model(a: Canary, b: Canary) -> bool:
    """Compares the likeliest next tokens, which tell apart two files with one name and one shape."""
    common = a.keys() & b.keys()
    return len(common) >= max(1, len(a) - 1) and all(abs(a[token] - b[token]) <= _TOLERANCE for token in common)
