"""What the engine wants done. A command with a ticket is answered by an event with that ticket."""

from dataclasses import dataclass
from typing import Literal

from policies.calls import Call
from policies.prompts.fingerprint import Fingerprint
from policies.records import Snapshot, StoredModel
from policies.views import JobView, Loss, Verdict


@dataclass(frozen=True, slots=True)
class Route:
    job: int
    upstream: int


@dataclass(frozen=True, slots=True)
class Render:
    ticket: int
    server: int
    source: object
    fingerprint: Fingerprint
    with_cut_points: bool
    job: int | None  # the request's id, if this is a request's own prompt


@dataclass(frozen=True, slots=True)
class Count:
    ticket: int
    server: int
    job: int


@dataclass(frozen=True, slots=True)
class Send:
    ticket: int
    server: int
    job: int  # the id of the request or background job that the call is for
    slot: int | None  # None leaves the choice to the server
    call: Call
    lora: str


@dataclass(frozen=True, slots=True)
class Cancel:
    ticket: int


@dataclass(frozen=True, slots=True)
class ClearRun:
    ticket: int
    run: int


@dataclass(frozen=True, slots=True)
class Poll:
    server: int


@dataclass(frozen=True, slots=True)
class WakeAt:
    """Asks for a `Woke` event at this time. Replaces any earlier `WakeAt`."""

    time: float


@dataclass(frozen=True, slots=True)
class JobStarted:
    """Announces that a background job has started."""

    job: int
    server: int


@dataclass(frozen=True, slots=True)
class Finish:
    job: int
    verdict: Verdict
    view: JobView
    loss: Loss | None = None


@dataclass(frozen=True, slots=True)
class ServerReady:
    server: int


@dataclass(frozen=True, slots=True)
class CloseServer:
    server: int
    loss: Loss
    busy_until: float  # calls that were already on their way may still start until this time
    fault: str | None  # why the server must pass a health prompt before it serves again


@dataclass(frozen=True, slots=True)
class Stopped:
    pass


@dataclass(frozen=True, slots=True)
class KeepFile:
    """Stores the record of a snapshot that is new or has changed."""

    snapshot: Snapshot


@dataclass(frozen=True, slots=True)
class DeleteFile:
    name: str


@dataclass(frozen=True, slots=True)
class KeepModel:
    model: StoredModel


@dataclass(frozen=True, slots=True)
class KeepWrite:
    """Records a write to disk, so that it counts against the write budget after a restart too."""

    at: float
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Log:
    level: Literal["info", "warning", "error"]
    event: str
    fields: dict[str, object]
    once: str | None = None  # if set, the event is logged only once for each value of this field


@dataclass(frozen=True, slots=True)
class Tally:
    """Adds an amount to a counter or a histogram of the metrics."""

    metric: str
    labels: tuple[str, ...] = ()
    amount: float = 1


Command = (
    Route
    | Render
    | Count
    | Send
    | Cancel
    | ClearRun
    | Poll
    | WakeAt
    | JobStarted
    | Finish
    | ServerReady
    | CloseServer
    | Stopped
    | KeepFile
    | DeleteFile
    | KeepModel
    | KeepWrite
    | Log
    | Tally
)
