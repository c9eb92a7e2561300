"""The steps of a plan. One executor runs them; the log and the status page show them."""

from dataclasses import dataclass

from policies.snapshots import Kind, Match


@dataclass(frozen=True, slots=True)
class Probe:
    """Find out how the model rewinds, and which stored snapshots are its own."""


@dataclass(frozen=True, slots=True)
class Scrub:
    """Empty the slot, checkpoints included."""


@dataclass(frozen=True, slots=True)
class Restore:
    match: Match


@dataclass(frozen=True, slots=True)
class Prefill:
    """Leave exactly the prompt's first `end` tokens in the slot. If it holds more, that is a rewind."""

    end: int
    checkpoints_at: tuple[int, ...] = ()
    # Older builds abort on a prompt that ends exactly at a checkpoint. So where the slot may hold all of it already,
    # the same prompt with another last token goes first, which drops any such checkpoint.
    may_be_held: bool = False
    checks_logits: bool = False  # before a save, so that no NaN is ever stored


@dataclass(frozen=True, slots=True)
class Save:
    kind: Kind


@dataclass(frozen=True, slots=True)
class Forward:
    """Send the client's own request."""


Step = Probe | Scrub | Restore | Prefill | Save | Forward
