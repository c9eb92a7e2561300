"""The experiment that the proxy makes where slots can be saved, or the model has a window: about 100 tokens."""

from policies.prompts import CHECKPOINT_DISTANCE, CHECKPOINT_SPACING
from policies.steps import Prefill
from policies.tokens import Tokens, pack
from policies.traits import Rewind

TEXT = " ".join(
    f"{number}{letter}" for letter, number in zip("abcdefghijklmnopqrstuvwxyz" * 4, range(100), strict=False)
)
_FIRST_END, _MARK, _SECOND_END, _FORK = 72, 76, 84, 82  # the first is long enough for a checkpoint on any build
TOKENS, SHORT_TOKENS = _FORK + 1, 8
FILLER = 1000  # a token id that every vocabulary has
_TOLERANCE = 0.03  # batching alone moves a log-probability by less

Canary = dict[int, float]


def experiments(tokens: Tokens) -> list[tuple[Tokens, Prefill]]:
    """The second prompt extends the first, and the third parts from the second just before its end."""
    fork = tokens[:_FORK] + pack([tokens[_FORK] + 1])
    return [(tokens, Prefill(_FIRST_END)), (tokens, Prefill(_SECOND_END, (_MARK,))), (fork, Prefill(len(fork)))]


def conclude(reused_tokens: int) -> tuple[Rewind, int]:
    """From what the last prompt reused: how the slot rewinds, and the least distance between its checkpoints."""
    if reused_tokens == _FORK:
        return Rewind.ANYWHERE, 0
    if reused_tokens >= _SECOND_END - CHECKPOINT_DISTANCE:
        return Rewind.CHECKPOINTS, 0
    if reused_tokens >= _FIRST_END:
        return Rewind.MARKS, 0
    return (Rewind.CHECKPOINTS, CHECKPOINT_SPACING) if reused_tokens else (Rewind.NEVER, 0)


def shows_checkpoints(batch_ends: list[int]) -> bool:
    """A server that keeps checkpoints gives a prompt's last few tokens a batch of their own."""
    return bool(batch_ends) and batch_ends[-1] - CHECKPOINT_DISTANCE in batch_ends


def is_same_model(a: Canary, b: Canary) -> bool:
    """Compares the likeliest next tokens, which tell apart two files with one name and one shape."""
    common = a.keys() & b.keys()
    return len(common) >= max(1, len(a) - 1) and all(abs(a[token] - b[token]) <= _TOLERANCE for token in common)
