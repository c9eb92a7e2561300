"""A step is one call with its purpose. An entry is a step that has been sent, with what came of it."""

from dataclasses import dataclass
from enum import Enum, auto

from policies.cache.model import Start
from policies.calls import Call, Checked, Erase, Failed, Failure, Prefill, Prefilled, Result
from policies.records import Kind, Snapshot
from policies.state.slots import Slot


class Purpose(Enum):
    FORWARD = auto()  # the client's own request
    PREFILL = auto()  # a prefix of the request: to coalesce, to steer, or to reach a point that is saved
    CHUNK = auto()  # a short prefix, so that other streams go on
    ASK = auto()  # a prefill that is stopped if the slot turns out to hold less than a file
    RECOMPUTE = auto()  # a prefix without the cache, after NaN
    AHEAD = auto()  # a prompt that nobody has sent yet
    SWAP = auto()  # one token, which makes the server copy the slot to its RAM cache
    REWIND = auto()  # roll the slot back to where a file must end
    SAVE = auto()
    REFERENCE = auto()  # one token after a new file; see `cache.references`
    RESTORE = auto()
    SECURE = auto()  # a few tokens after a save or a restore, which leave the checkpoint that the next turn needs
    ERASE = auto()
    SCRUB = auto()  # part of emptying a slot of its tokens and its checkpoints
    REPLAY = auto()  # a check of the logits of a reply that looks like NaN
    CHECK = auto()  # a check of any other prompt for NaN
    FLUSH = auto()  # filler over the cells that held NaN
    PROBE = auto()  # part of a calibration


_LABELS = {Purpose.REPLAY: "check logits", Purpose.CHECK: "check logits"}


@dataclass(frozen=True, slots=True)
class Step:
    purpose: Purpose
    call: Call
    tokens: int = 0  # the number of tokens that a save or a restore is for
    kind: Kind = Kind.CONVERSATION  # the kind of snapshot that a save makes
    snapshot: Snapshot | None = None  # the snapshot that is restored, or that gets a reference
    slot: Slot | None = None  # the job moves to this slot first
    is_exclusive: bool = False  # no other slot may prefill meanwhile; see `scheduling.exclusion`
    lora: str | None = None  # the LoRA scales, if they are not the job's own

    @property
    def is_experiment(self) -> bool:
        """True if this call to the server only tests or clears a cache, so that what it computes is never reused.

        It may therefore start from any cached state, even one that would give a wrong answer.
        """
        return self.purpose in (Purpose.SWAP, Purpose.SCRUB, Purpose.FLUSH, Purpose.PROBE)

    @property
    def label(self) -> str:
        """Returns a short name for this call to the server, such as "prefill 512", for the log and the status page."""
        name = _LABELS.get(self.purpose, self.purpose.name.lower())
        if isinstance(self.call, Prefill) and self.purpose is not Purpose.AHEAD and not self.is_experiment:
            return f"prefill {self.call.end}"
        return f"{name} {self.tokens}" if self.tokens else name


@dataclass(slots=True)
class Entry:
    step: Step
    at: float
    tick: int  # the slot table's tick when the call was sent
    slot: Slot | None  # None without a pin
    position: int = 0  # the tokens that the call was expected to reuse
    call_s: float = 0.0  # what one more call was expected to cost when this step was chosen
    start: Start | None = None  # what a prompt starts from, once its slot is known
    result: Result | None = None  # None while the call runs
    is_trusted: bool = False  # the call could reuse only state that is known to be right
    prefilled_tokens: int = 0
    reply_tokens: int = 0
    is_varied: bool = False  # the reply was varied as of its latest token
    was_varied: bool = False
    launched_at: float | None = None
    was_useless: bool = False  # a restore that the next call did not reuse

    @property
    def failure(self) -> Failure | None:
        return self.result.kind if isinstance(self.result, Failed) else None

    @property
    def found_nan(self) -> bool:
        result = self.result
        return (isinstance(result, Prefilled) and result.has_nan) or result == Checked(is_finite=False)

    @property
    def is_refused_aid(self) -> bool:
        """True if this call was a prefill or a slot erase of the proxy's own, and the server refused it."""
        return self.failure is Failure.REFUSED and isinstance(self.step.call, Prefill | Erase)

    @property
    def is_own_prefill(self) -> bool:
        """True if this call is a prefill that the proxy itself sent, to compute a part of a waiting client's prompt."""
        return isinstance(self.step.call, Prefill) and self.step.call.is_for_client
