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
    job: int | None  # set if it is that request's own prompt


@dataclass(frozen=True, slots=True)
class Count:
    ticket: int
    server: int
    job: int


@dataclass(frozen=True, slots=True)
class Send:
    ticket: int
    server: int
    job: int  # the request that it is for, or the background job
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
    """Replaces the earlier one."""

    time: float


@dataclass(frozen=True, slots=True)
class JobStarted:
    """In the background."""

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
    busy_until: float  # calls that were on their way may start until then
    fault: str | None  # why it must pass a health prompt before it serves again


@dataclass(frozen=True, slots=True)
class Stopped:
    pass


@dataclass(frozen=True, slots=True)
class KeepFile:
    """A snapshot is new, or its record has changed."""

    snapshot: Snapshot


@dataclass(frozen=True, slots=True)
class DeleteFile:
    name: str


@dataclass(frozen=True, slots=True)
class KeepModel:
    model: StoredModel


@dataclass(frozen=True, slots=True)
class KeepWrite:
    """It counts against the write budget, also after a restart."""

    at: float
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Log:
    level: Literal["info", "warning", "error"]
    event: str
    fields: dict[str, object]
    once: str | None = None  # said only once for each value of this


@dataclass(frozen=True, slots=True)
class Tally:
    """Adds to a counter, or to a histogram."""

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
