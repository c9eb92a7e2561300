"""The events that tell the engine what has happened. The engine learns nothing in any other way."""

import math
from dataclasses import dataclass

from policies.calls import Result
from policies.flags.settings import ServerSettings
from policies.prompts.echo import Echo
from policies.prompts.fingerprint import CutPoints, Fingerprint, Json
from policies.prompts.profiles import Hints
from policies.prompts.tokens import Tokens
from policies.records import Snapshot, StoredModel
from policies.views import Loss, Party


@dataclass(frozen=True, slots=True)
class Reading:
    """The state of one slot, as `/slots` reports it."""

    is_busy: bool
    task_id: int | None
    held_tokens: int | None = None  # None on older builds, which do not report it


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What a loaded model says about itself."""

    label: str  # for the log
    identity: tuple[object, ...]  # JSON values that tell the model from others, and from other files of its name
    slot_count: int
    context_tokens: int  # the context size of one slot
    ubatch: int
    probe_tokens: Tokens  # `PROBE_TEXT` in the model's vocabulary
    name: str = ""
    can_save: bool = False
    has_adapters: bool = False
    has_projector: bool = False
    speculates: bool = False
    window_tokens: int | None = None  # from the model's file: 0 for no sliding window, None if unreadable
    settings: ServerSettings | None = None  # None where the server's command line is not known
    is_in_router: bool = False  # a router loads the model for a request, and unloads it for another model's request
    is_private: bool = False  # the proxy has started the server, on a port that no client knows


PROBE_TEXT = " ".join(f"{number}{chr(ord('a') + number % 26)}" for number in range(100))


@dataclass(frozen=True, slots=True)
class Request:
    """A client's request. If it has no fingerprint, it is not one well-formed prompt, but it still takes slots."""

    owner: str = ""  # stands for its API key
    model: str = ""
    fingerprint: Fingerprint | None = None
    source: object = None  # what `Render` needs; None if the prompt cannot be rendered
    hints: Hints = Hints()  # noqa: RUF009
    task: str = ""  # the text of its last message
    party: Party = Party()  # noqa: RUF009
    messages: list[Json] | None = None  # in the chat form, as its client sent them; None for a raw prompt
    usual_echo: Echo = Echo()  # noqa: RUF009  (how clients of its dialect send a reply back)
    is_stream: bool = True
    refuses_cache: bool = False
    lora: str = ""
    client_slot: int | None = None
    can_be_pinned: bool = True
    generates: bool = True  # False for embeddings and the like
    width: int = 1  # the number of slots that it takes; 0 if unknown
    max_tokens: int | None = None
    bound_tokens: int = 0  # an upper bound on its prompt's tokens, from its size in bytes
    changes_adapters: bool = False


@dataclass(frozen=True, slots=True)
class Candidate:
    upstream: int
    server: int | None  # None if the model is not loaded there


@dataclass(frozen=True, slots=True)
class StoreOpened:
    snapshots: tuple[Snapshot, ...]
    models: tuple[StoredModel, ...]
    has_folder: bool
    is_persistent: bool
    writes: tuple[tuple[float, int], ...] = ()  # the time and size of each recent save by another run
    room_bytes: float = math.inf  # as in `RoomChanged`


@dataclass(frozen=True, slots=True)
class StoreChanged:
    """Another process that uses the same snapshot folder has changed its contents."""

    snapshots: tuple[Snapshot, ...]  # the snapshots that are new or changed
    removed: tuple[str, ...]
    models: tuple[StoredModel, ...]
    writes: tuple[tuple[float, int], ...]


@dataclass(frozen=True, slots=True)
class RoomChanged:
    room_bytes: float  # the most that all snapshots together may take, so that their disk keeps some free space


@dataclass(frozen=True, slots=True)
class ServerConnected:
    server: int  # a new id for each connection, so that a late event of an old connection does no harm
    info: ModelInfo
    readings: tuple[Reading, ...]


@dataclass(frozen=True, slots=True)
class ServerLost:
    server: int
    loss: Loss


@dataclass(frozen=True, slots=True)
class SlotsPolled:
    server: int
    readings: tuple[Reading, ...]
    has_moved: bool  # the server has made progress since the last poll


@dataclass(frozen=True, slots=True)
class RequestOffered:
    """A request has arrived, or must find another server. The engine answers with `Route`."""

    job: int
    request: Request
    candidates: tuple[Candidate, ...]


@dataclass(frozen=True, slots=True)
class RequestAttached:
    job: int
    server: int


@dataclass(frozen=True, slots=True)
class UpstreamFailed:
    """The request could not be attached to a server of its upstream."""

    job: int
    loss: Loss


@dataclass(frozen=True, slots=True)
class RequestLeft:
    job: int


@dataclass(frozen=True, slots=True)
class Rendered:
    ticket: int
    tokens: "Tokens | None"  # None if the prompt cannot be rendered
    cut_points: CutPoints | None = None


@dataclass(frozen=True, slots=True)
class Counted:
    ticket: int
    tokens: int | None


@dataclass(frozen=True, slots=True)
class CallProgressed:
    """The server has given the call a slot. The counts are totals so far."""

    ticket: int
    prefilled_tokens: int = 0
    reply_tokens: int = 0
    is_varied: bool = False


@dataclass(frozen=True, slots=True)
class RunSuspected:
    """A stream that has reached its client is repeating one token. The stream is held back until `ClearRun`."""

    ticket: int
    run: int


@dataclass(frozen=True, slots=True)
class CallEnded:
    """A call has ended. This event comes exactly once for each `Send`, also after `Cancel`."""

    ticket: int
    result: Result


@dataclass(frozen=True, slots=True)
class Woke:
    pass


@dataclass(frozen=True, slots=True)
class DrainEnded:
    """The proxy is stopping: requests end now, and warm slots are saved."""


Event = (
    StoreOpened
    | StoreChanged
    | RoomChanged
    | ServerConnected
    | ServerLost
    | SlotsPolled
    | RequestOffered
    | RequestAttached
    | UpstreamFailed
    | RequestLeft
    | Rendered
    | Counted
    | CallProgressed
    | RunSuspected
    | CallEnded
    | Woke
    | DrainEnded
)
