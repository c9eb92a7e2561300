"""Plays a script against any chat-completions URL, and times the replies."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import aiohttp
import orjson

from proxy.commands.bench.script import Beside, InOrder, Step, Together, Turn
from proxy.commands.bench.voice import Voice
from proxy.http.dialects import base
from proxy.http.dialects.chat import Chat
from proxy.llama import sse
from proxy.llama.client import Json, Llama, Refused, ServerError

_TOKENS_BEFORE_INTERRUPTING = 4


def open_session() -> aiohttp.ClientSession:
    """Opens an HTTP session that never reuses a connection.

    llama-server closes a stream's connection unannounced, and the next request on it would fail.
    """
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=None, sock_connect=10))


@dataclass
class Reply:
    turn: Turn
    sent_at: float = 0
    token_times: list[float] = field(default_factory=list)
    text: str = ""
    body: Json = field(default_factory=dict)  # as it was sent
    new_tokens: int = 0  # the tokens of the request's last message, and of what the template puts after that
    read: base.Reply = field(default_factory=base.Reply)
    headers: dict[str, str] = field(default_factory=dict)  # names in lower case
    error: str | None = None
    in_background: bool = False  # the stream of a `Beside`

    @property
    def ttft(self) -> float:
        return self.token_times[0] - self.sent_at

    @property
    def waited_tokens(self) -> int:
        return (self.read.prompt_tokens or 0) - (self.read.reused_tokens or 0)

    @property
    def worst_gap(self) -> float:
        return max((b - a for a, b in pairwise(self.token_times)), default=0)


class Client:
    """Plays a script's steps and collects the replies. A failure is recorded in its `Reply`, and the script goes on."""

    def __init__(
        self, target: Llama, on_reply: Callable[[Reply], None] | None = None, voice: Voice | None = None
    ) -> None:
        self._target, self._voice = target, voice
        self._said: dict[int, Json] = {}  # by the identity of the scripted reply
        self._on_reply = on_reply
        self.replies: list[Reply] = []  # in the order they ended

    async def play(self, step: Step) -> None:
        match step:
            case Turn():
                await asyncio.sleep(step.pause_s)
                self._record(await self.send(Reply(step)))
            case InOrder(steps):
                for child in steps:
                    await self.play(child)
            case Together(steps):
                await asyncio.gather(*map(self.play, steps))
            case Beside(stream, turn):
                await self._play_beside(Reply(stream, in_background=True), turn)

    async def _play_beside(self, stream: Reply, turn: Turn) -> None:
        streaming = asyncio.create_task(self.send(stream))
        try:
            await _until_tokens(stream, _TOKENS_BEFORE_INTERRUPTING, streaming)
            await self.play(turn)
            # A gap is known only once the next token ends it.
            await _until_tokens(stream, len(stream.token_times) + 1, streaming)
            if streaming.done():
                stream.error = stream.error or "the stream ended before the prompt beside it was answered"
        finally:
            streaming.cancel()
            await asyncio.wait([streaming])
        self._record(stream)

    def _record(self, reply: Reply) -> None:
        self.replies.append(reply)
        if self._on_reply:
            self._on_reply(reply)

    async def send(self, reply: Reply) -> Reply:
        """Sends the chat request that `reply` was made for, and returns `reply` filled in from the streamed answer.

        The text, the time at which each token arrived, and any error are recorded.
        """
        headers = {"Content-Type": "application/json", **self._target.credentials, **reply.turn.headers}
        body = orjson.dumps(self._body(reply))
        reply.sent_at = time.perf_counter()
        finished = False
        try:
            async with self._target.open("POST", "/v1/chat/completions", headers, body) as response:
                reply.headers = {name.lower(): value for name, value in response.headers.items()}
                if response.status != 200:
                    raise Refused(response.status, await response.read())
                splitter = sse.EventSplitter()
                async for chunk in response.content.iter_any():
                    for event in splitter.feed(chunk):
                        finished |= _note_event(reply, sse.json_object(sse.data_of(event) or b""))
            if not finished:
                raise ServerError("the stream was cut short")
        except ServerError as error:
            reply.error = str(error)
        if reply.turn.reply is not None:
            self._said[id(reply.turn.reply)] = reply.read.as_message()
        return reply

    def _body(self, reply: Reply) -> Json:
        turn, messages = reply.turn, list[Json]()
        for message in turn.body["messages"]:
            calls = messages[-1].get("tool_calls") if messages and turn.reply and message["role"] == "tool" else None
            messages.append(
                message | {"tool_call_id": calls[0]["id"]} if calls else self._said.get(id(message), message)
            )
        reply.body = turn.body | {"messages": messages}
        return reply.body | (self._voice.saying(turn.reply) if self._voice and turn.reply else {})


def _note_event(reply: Reply, event: Json) -> bool:
    """Adds one streamed chat event to the record of a reply, and returns whether the event ends the answer."""
    if error := event.get("error"):
        raise ServerError(f"error in the stream: {error.get('message') if isinstance(error, dict) else error}")
    Chat().read_event(event, reply.read)
    choice = (event.get("choices") or [{}])[0]
    delta, finished = choice.get("delta") or {}, bool(choice.get("finish_reason"))
    text = delta.get("content") or delta.get("reasoning_content") or ""
    # An empty delta is a keep-alive and no token, unless it ends an answer that had none.
    if text or delta.get("tool_calls") or (finished and not reply.token_times):
        reply.token_times.append(time.perf_counter())
        reply.text += text
    return finished


async def _until_tokens(reply: Reply, count: int, streaming: asyncio.Task[Reply]) -> None:
    while len(reply.token_times) < count and not streaming.done():
        await asyncio.wait([streaming], timeout=0.005)
