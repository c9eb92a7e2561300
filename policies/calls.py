"""The calls on a slot that the engine can ask for, and their results."""

from dataclasses import dataclass, field
from enum import Enum, auto

from policies.prompts.fingerprint import Json
from policies.prompts.tokens import Tokens

HEALTH_PROMPT = "The quick brown fox jumps over the lazy dog, and then"


@dataclass(frozen=True, slots=True)
class Prefill:
    """Leaves exactly `tokens[:end]` in the slot. If the slot holds more, the call is a rewind."""

    tokens: Tokens
    end: int
    start: int = 0  # how many of the tokens the slot is believed to hold already
    checkpoints_at: tuple[int, ...] = ()
    logprobs: int = 0  # how many log-probabilities to report for the next token
    is_cached: bool = True
    min_reuse: int = 0  # stop the call at once if the server reuses fewer tokens
    is_for_client: bool = False  # the call counts as part of the prefill of the job's request


@dataclass(frozen=True, slots=True)
class Erase:
    pass


@dataclass(frozen=True, slots=True)
class Save:
    name: str = ""  # chosen when the call is sent
    is_indexed: bool = False
    is_scratch: bool = False  # the file is only measured, and then deleted
    pads_window: int = 0  # the size in tokens of the window to pad; see `proxy.llama.window_file`
    # The file is a scratch file that is padded whatever its window's size, and is kept until the next scratch file.
    tests_window: bool = False
    expected_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Restore:
    name: str


@dataclass(frozen=True, slots=True)
class CheckLogits:
    prompt: "Tokens | str | None" = None  # None for the request's own prompt and its reply so far
    is_cached: bool = True
    run: int | None = None  # replay only the few tokens around the start of this run of the reply


@dataclass(frozen=True, slots=True)
class Forward:
    """Sends the client's own request, and relays the reply."""

    adds_slot: bool = False
    is_cached: bool = True
    may_shift: bool = True  # False keeps `--cache-reuse` from moving cached tokens to other positions
    holds_start: bool = True  # hold back a reply that begins like NaN, so that the request can be sent again
    holds_all: bool = False  # hold back the whole reply, so that it can give way to another request at any time


Call = Prefill | Erase | Save | Restore | CheckLogits | Forward


@dataclass(frozen=True, slots=True)
class Prefilled:
    slot: int
    reused_tokens: int
    prefilled_tokens: int
    seconds: float
    logprobs: dict[int, float | None] = field(default_factory=dict)  # by token; None stands for NaN
    batch_ends: tuple[int, ...] = ()
    checkpoints_at: tuple[int, ...] = ()  # the checkpoints that were asked for, perhaps a few tokens earlier

    @property
    def finite_logprobs(self) -> dict[int, float]:
        return {token: logprob for token, logprob in self.logprobs.items() if logprob is not None}

    @property
    def has_nan(self) -> bool:
        return None in self.logprobs.values()


@dataclass(frozen=True, slots=True)
class Erased:
    tokens: int


@dataclass(frozen=True, slots=True)
class CacheLayout:
    streams: int  # the number of cache streams; 1 if all slots share one pool
    has_window: bool | None  # None if the file goes on with a part of another kind, such as a recurrent state


@dataclass(frozen=True, slots=True)
class Window:
    """The size and digest of the sliding window in a file, before the file was padded."""

    tokens: int
    digest: str


@dataclass(frozen=True, slots=True)
class Transferred:
    tokens: int
    size_bytes: int
    seconds: float  # by the server's clock
    wall_seconds: float = 0.0
    is_seen: bool = False  # the proxy found the saved file whole in its folder
    layout: CacheLayout | None = None  # read from the file of an empty slot
    extra_bytes: int = 0  # the size of the extra files that a fork of llama.cpp wrote beside the saved file
    window: Window | None = None  # set by a window test, if the prompt is longer than the window


@dataclass(frozen=True, slots=True)
class Checked:
    is_finite: bool


@dataclass(frozen=True, slots=True)
class Answered:
    """What has been read of the reply to a client's request."""

    prompt_tokens: int | None = None
    reused_tokens: int | None = None
    reply_tokens: int = 0
    prefill_seconds: float | None = None
    reply_seconds: float | None = None
    tool_arguments: tuple[str, ...] | None = None  # the string values of its tool calls; None if it called no tool
    reached_client: bool = False  # the client has a part of the reply, so the request cannot be sent again
    message: Json | None = None  # the reply in the chat form, once it is complete
    begun: Json | None = None  # the reply so far, complete or not
    accepted_tokens: int | None = None  # how many of the reply's tokens were accepted drafts
    overflowed: bool = False
    is_varied: bool = False  # its tokens differ, which shows that its logits were finite
    ends_in_run: bool = False  # it ends by repeating one token, as NaN logits do
    may_end_in_nan: bool = False  # its last token or two could be the start of a NaN run
    ended_itself: bool = False  # it ended neither at a limit, nor on a stop word that NaN could match


class Failure(Enum):
    REFUSED = auto()
    OVERFLOW = auto()  # the shared pool was full, and the server dropped every running request
    BAD_FILE = auto()
    MODEL_CHANGED = auto()
    # After the failures below, the server may still be working on the call.
    LOST = auto()
    CANCELLED = auto()
    TOO_LITTLE_REUSE = auto()
    SUSPECT_RUN = auto()  # a reply that looked like NaN was stopped before the client got any of it

    @property
    def is_clean(self) -> bool:
        return self in (Failure.REFUSED, Failure.OVERFLOW, Failure.BAD_FILE, Failure.MODEL_CHANGED)


@dataclass(frozen=True, slots=True)
class Failed:
    kind: Failure
    message: str = ""
    status: int = 0
    partial: Answered | None = None  # the reply so far, for a Forward that the server had not refused


Result = Prefilled | Erased | Transferred | Checked | Answered | Failed
