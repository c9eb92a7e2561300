"""A workload as data. Its replies are scripted, so every arm gets the same prompts."""

from dataclasses import dataclass, field, replace

from proxy.commands.bench.voice import Voice
from proxy.llama.client import Json


@dataclass(frozen=True)
class Turn:
    body: Json
    headers: dict[str, str] = field(default_factory=dict)
    reply: Json | None = None  # the server is made to say this, and later turns send back what it said
    pause_s: float = 0.0  # the pause before the turn is sent

    def with_options(self, **options: object) -> "Turn":
        return replace(self, body=self.body | options)


@dataclass(frozen=True)
class InOrder:
    steps: list["Step"]


@dataclass(frozen=True)
class Together:
    steps: list["Step"]


@dataclass(frozen=True)
class Beside:
    """`turn` is sent once `stream` is generating, and `stream` is hung up on once `turn` is answered."""

    stream: Turn
    turn: Turn


Step = Turn | InOrder | Together | Beside


def turns_of(step: Step) -> list[Turn]:
    if isinstance(step, Turn):
        return [step]
    if isinstance(step, Beside):
        return [step.stream, step.turn]
    return [turn for child in step.steps for turn in turns_of(child)]


@dataclass(frozen=True)
class Workload:
    name: str
    script: Step
    before_restart: Step | None = None  # played first and not measured
    min_slots: int = 1
    voice: Voice | None = None  # how to make this server say the scripted replies

    @property
    def is_spoken(self) -> bool:
        return any(turn.reply for turn in self.turns)

    @property
    def earlier_turns(self) -> list[Turn]:
        return turns_of(self.before_restart) if self.before_restart else []

    @property
    def turns(self) -> list[Turn]:
        return self.earlier_turns + turns_of(self.script)
