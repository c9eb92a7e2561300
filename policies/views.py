"""Read-only views of the engine's state. The string enums' values are public, in JSON, headers and metric labels."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from policies.prompts.tokens import Tokens

RENDERING = "rendering"  # the ledger's name for the time that the proxy takes to read and to place a request
# The tokens just before a change to a prompt, the old tokens from there on, and the new tokens from there on.
Excerpt = tuple[Tokens, Tokens, Tokens]


class Role(StrEnum):
    MAIN = "main"
    SUB_AGENT = "sub-agent"
    SIDE = "side"


class Reason(StrEnum):
    """Why a request got its slot."""

    WARM = "warm"
    EMPTY = "empty"
    SPARE = "spare"
    PREFIX = "prefix"
    EVICT = "evict"
    CLIENT = "client"
    SERVER = "server"


class Cause(StrEnum):
    """Why a request missed the cache."""

    NEW_CONVERSATION = "new-conversation"
    EVICTED = "evicted"
    SYSTEM_CHANGED = "system-prompt-changed"
    TOOLS_CHANGED = "tools-changed"
    TOOLS_REORDERED = "tools-reordered"
    MESSAGE_EDITED = "message-edited"
    THOUGHTS_DROPPED = "thoughts-dropped"
    HISTORY_REWRITTEN = "history-rewritten"
    NO_CHECKPOINT = "no-checkpoint"
    RESTORE_FAILED = "restore-failed"
    SERVER_RESTARTED = "server-restarted"
    LORA_CHANGED = "lora-changed"
    CACHING_OFF = "caching-off"
    CONTEXT_SHIFTED = "context-shifted"
    PROXY = "proxy"


class Feature(StrEnum):
    """What `--without` can turn off."""

    SNAPSHOTS = "snapshots"
    PACING = "pacing"
    COALESCING = "coalescing"
    WORK_AHEAD = "work-ahead"
    MERGING = "system-merging"
    ALL = "all"


class Source(StrEnum):
    """Where the waiting that was spared came from. The amounts of `OWN_COSTS` are negative."""

    KEPT_SLOTS = "kept-slots"
    SHARED_PREFIXES = "shared-prefixes"
    RESTARTS = "restarts"
    WORK_AHEAD = "work-ahead"
    COALESCING = "coalescing"
    OWN_COSTS = "own-costs"


class Move(StrEnum):
    """The closed list of what the proxy may do besides forwarding a request; see `policies.planning.gate`."""

    PIN = "pin"
    EXTEND = "extend"
    PACE = "pacing"
    SAVE = "save"
    RESTORE = "restore"
    KEEP = "keep-idle-slot"
    HOLD = "hold"
    BET = "work-ahead"
    ASIDE = "second-prompt"
    SCRUB = "scrub"


class Activity(StrEnum):
    QUEUE = "queue"
    RESTORE = "restore"
    PREFILL = "prefill"
    SAVE = "save"
    GENERATE = "generate"
    AHEAD = "ahead"


class SlotState(StrEnum):
    EMPTY = "empty"
    WARM = "warm"
    SPARE = "spare"
    BUSY = "busy"
    SAVING = "saving"
    UNSURE = "unsure"


class Verdict(Enum):
    """How a job, or one attempt at it, has ended."""

    DONE = auto()  # for a request: the server's answer or refusal is passed to the client
    FAILED = auto()
    LEFT = auto()
    QUEUE_FULL = auto()
    DISPLACED = auto()  # the job lost its slot, or needs room first
    FALSE_ALARM = auto()  # the reply was stopped for a NaN check that found nothing
    OVERFLOW = auto()
    NON_FINITE = auto()
    REROUTED = auto()  # the job's server is gone, and the request may be offered again
    LOST = auto()


class LossKind(StrEnum):
    DOWN = "upstream_down"
    LOADING = "upstream_loading"
    FAULTY = "upstream_faulty"
    STALLED = "upstream_stalled"
    SHUTDOWN = "shutting_down"


@dataclass(frozen=True, slots=True)
class Loss:
    """Why a server can no longer be used."""

    kind: LossKind
    message: str


@dataclass(frozen=True, slots=True)
class Miss:
    cause: Cause
    message: int | None
    at_token: int | None
    tokens: int
    seconds: float
    move: Move | None = None  # the move that lost the tokens, if the proxy is the cause


@dataclass(frozen=True, slots=True)
class Saved:
    tokens: int = 0
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Span:
    phase: Activity
    start: float
    end: float | None = None


@dataclass(frozen=True, slots=True)
class JobView:
    conversation: int | None = None
    role: Role | None = None
    slot: int | None = None
    reason: Reason | None = None
    is_queued: bool = False
    is_resumed: bool = False  # its conversation is new to this run, and its history was found
    is_unassigned: bool = False  # the server has picked its slot, and no poll has shown which
    is_exposed: bool = False  # another request's NaN could reach it
    steps: tuple[str, ...] = ()
    spans: tuple[Span, ...] = ()
    first_token_at: float | None = None
    prompt_tokens: int = 0
    prefilled_tokens: int = 0
    ahead_used_tokens: int = 0  # tokens that were prefilled for it before it came, and that it reused
    ahead_wasted_tokens: int = 0
    reply_tokens: int = 0
    prefill_seconds: float = 0.0
    miss: Miss | None = None
    divergence: Excerpt | None = None
    rewind: str | None = None  # how far back its server can go in a prompt, which decides the advice on a miss
    booked: tuple[tuple[str, float], ...] = ()  # the seconds that each move, or `RENDERING`, gained or lost for it


@dataclass(frozen=True, slots=True)
class Advice:
    id: str
    flags: str
    why: str


@dataclass(frozen=True, slots=True)
class SlotView:
    id: int
    state: SlotState
    conversation: int | None
    tokens: int


@dataclass(frozen=True, slots=True)
class Traits:
    snapshots: bool
    rewind: str | None
    clears_idle_slots: bool | None
    has_ram_cache: bool | None
    shares_pool: bool | None
    ubatch: int
    why_no_snapshots: str | None = None


class Party(NamedTuple):
    """The client to whose account in the ledger a move is booked."""

    client: str = ""  # stands for the program that sent a request
    name: str = "other"  # the name of that program's profile


@dataclass(frozen=True, slots=True)
class LedgerLine:
    move: Move
    client: str
    gained_s: float
    lost_s: float
    stepped_back_until: float | None


@dataclass(frozen=True, slots=True)
class ServerView:
    queued: int
    is_in_use: bool
    progress_at: float
    traits: Traits
    advice: tuple[Advice, ...]
    slots: tuple[SlotView, ...]
    ledger: tuple[LedgerLine, ...]


@dataclass(frozen=True, slots=True)
class ConversationView:
    id: int
    role: Role
    parent: int | None
    turns: int
    prompt_tokens: int
    running: bool
    seen_at: float


@dataclass(frozen=True, slots=True)
class Totals:
    conversations: int
    snapshots: int
    snapshot_bytes: int
    written_bytes: int  # in the last 24 hours
    saved: dict[Source, Saved]
