"""Each conversation's last exchange, kept to guess its next prompt and to learn its client's habits."""

import contextlib
from dataclasses import dataclass, replace

from policies.prompts.echo import Echo, learn, next_history
from policies.prompts.fingerprint import Json

MARK = "Zqxj7"  # stands for the words that nobody knows yet
_KEPT_EXCHANGES, _KEPT_CLIENTS = 16, 256


@dataclass(frozen=True, slots=True)
class Guess:
    """What the renderer needs for a next prompt."""

    client: str
    chat: Json
    reply: Json
    was_stopped: bool
    held_tokens: int  # in the slot, once the reply had ended
    echo: Echo

    @property
    def kind(self) -> str:
        return "stopped" if self.was_stopped else "call" if self.reply.get("tool_calls") else "answer"

    def messages(self) -> list[Json]:
        """With stand-ins for the new ones."""
        calls = self.reply.get("tool_calls", ())
        results = [{"role": "tool", "tool_call_id": call["id"], "content": MARK} for call in calls]
        return next_history(self.echo, self.chat["messages"], self.reply) + (
            results or [{"role": "user", "content": MARK}]
        )


class Guesses:
    def __init__(self) -> None:
        self._last: dict[int, Guess] = {}  # by conversation, oldest first
        self._echoes: dict[tuple[str, str], Echo] = {}  # by client and kind of reply

    def after_reply(self, conversation: int, guess: Guess) -> Guess:
        """`guess.echo` is for a client that has shown no habits yet."""
        echo = self._echoes.get((guess.client, guess.kind))
        if echo is None and (other := self._echoes.get((guess.client, "call"))):
            echo = replace(guess.echo, keeps_thoughts=other.keeps_thoughts, strips_text=other.strips_text)
        self._last[conversation] = guess = replace(guess, echo=echo or guess.echo)
        if len(self._last) > _KEPT_EXCHANGES:
            del self._last[next(iter(self._last))]
        return guess

    def see_request(self, conversation: int, chat: Json) -> None:
        if (last := self._last.pop(conversation, None)) is None:
            return
        with contextlib.suppress(TypeError, KeyError, AttributeError):
            echo = learn(last.echo, last.chat["messages"], last.reply, chat["messages"], was_stopped=last.was_stopped)
            self._echoes[last.client, last.kind] = echo
        if len(self._echoes) > _KEPT_CLIENTS:
            del self._echoes[next(iter(self._echoes))]
