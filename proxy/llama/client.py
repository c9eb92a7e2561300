"""llama-server's HTTP API. Every call that the project itself makes to a server goes through here."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import aiohttp
import msgspec
import orjson
from yarl import URL

from policies.calls import Prefilled, Transferred
from proxy.llama import replies, sse
from proxy.llama.connector import Connector
from proxy.llama.secret_path import SecretPath

Json = dict[str, Any]
NO_REUSE = {"Connection": "close"}  # after a stream the server closes the connection, though it says keep-alive
POOL_OVERFLOW = "Context size has been exceeded"  # with this the server drops every running request
ANSWER_S = 10.0
_HEALTH_CHECK_S = 2.0
_CONNECT_TIMEOUT_S = 5
_IDLE_CONNECTION_S = 2  # llama-server drops idle connections after 5 s, and a POST on a dropped one is not retried
_Result = TypeVar("_Result")


class ServerError(Exception):
    """A call to the server failed."""


class Unreachable(ServerError):
    """The connection to the server could not be made, or it broke."""


class Silent(Unreachable):
    """The server did not answer in time. It may only be busy."""


class Refused(ServerError):
    """The server answered with an error."""

    def __init__(self, status: int, body: bytes, headers: Mapping[str, str] | None = None) -> None:
        error = sse.json_object(body).get("error")
        self.status = status
        self.body = body
        self.headers = headers or {}
        self.message = str(error.get("message", "")) if isinstance(error, dict) else ""
        super().__init__(f"HTTP {status} {self.message}".strip())

    @property
    def is_pool_overflow(self) -> bool:
        return POOL_OVERFLOW in self.message


class Malformed(Refused):
    """The reply is not shaped as llama-server's are."""


class Unrenderable(Refused):
    """The proxy cannot reproduce this prompt."""

    def __init__(self, why: str) -> None:
        super().__init__(400, orjson.dumps({"error": {"message": why}}))


def typed(reply: object, kind: type[_Result]) -> _Result:
    try:
        return msgspec.convert(reply, kind)
    except msgspec.ValidationError as error:
        raise Malformed(502, orjson.dumps({"error": {"message": f"unexpected reply: {error}"}})) from None


def open_session() -> aiohttp.ClientSession:
    """Opens an HTTP session that adds nothing to a request, and changes nothing in a reply."""
    return aiohttp.ClientSession(
        connector=Connector(_IDLE_CONNECTION_S),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
    )


def bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


@dataclass(frozen=True, slots=True)
class Llama:
    session: aiohttp.ClientSession
    url: str
    credentials: Mapping[str, str] = field(default_factory=dict, repr=False)
    model: str | None = None  # a router needs the model's name on every call
    patience_s: float = ANSWER_S  # how long a server that is waking is waited for
    secret: SecretPath = field(default_factory=SecretPath)

    def using(self, credentials: Mapping[str, str]) -> Self:
        return replace(self, credentials=credentials)

    @asynccontextmanager
    async def open(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends one HTTP request to the server exactly as given, and yields the response, as a context manager.

        Leaving the block before the reply's end hangs up, which cancels the server's work.
        """
        url = URL(self.secret.base_for(self.url, method, target) + target, encoded=True)
        try:
            async with self.session.request(method, url, headers=headers, data=body, allow_redirects=False) as reply:
                yield reply
        except aiohttp.ClientError as error:
            raise Unreachable(f"{self.url}: {_cause(error)}") from error

    async def get(self, path: str) -> Any:
        query = URL().with_query(model=self.model, autoload="false").raw_query_string if self.model else ""
        async with self.open("GET", f"{path}?{query}" if query else path, self.credentials, None) as reply:
            return await _read_json(reply)

    async def get_soon(self, path: str) -> Any:
        """Sends a GET to a route that the server answers at once, however busy its slots are, and returns the JSON.

        Raises Silent if no answer comes within `ANSWER_S` seconds.
        """
        try:
            return await asyncio.wait_for(self.get(path), ANSWER_S)
        except TimeoutError:
            raise Silent(f"{self.url}: no answer in {ANSWER_S:g} s") from None

    async def get_when_awake(self, path: str) -> Any:
        return await self.while_alive(self.get(path))

    async def while_alive(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Awaits and returns the result of `work`, while polling `/health` to fail early if the server has gone.

        Raises Silent after `patience_s` seconds. A server that reloads its model after a sleep answers only `/health`,
        for as long as the loading takes.
        """
        task = asyncio.create_task(work)
        try:
            async with asyncio.timeout(self.patience_s):
                while not (await asyncio.wait([task], timeout=_HEALTH_CHECK_S))[0]:
                    with suppress(Refused):
                        await self.get_soon("/health")
        except TimeoutError:
            raise Silent(f"{self.url}: no answer in {self.patience_s:g} s") from None
        finally:
            task.cancel()
        return task.result()

    async def post(self, path: str, body: Json) -> Any:
        async with self._posting(path, body) as reply:
            return await _read_json(reply)

    async def stream(self, path: str, body: Json) -> AsyncGenerator[Json, None]:
        """Posts a request as a stream, and yields the JSON of each event. Raises Refused for an error.

        The server notices a hang-up on a stream much sooner than on any other request.
        """
        async with self._posting(path, body | {"stream": True}) as reply:
            if reply.status != 200:
                raise Refused(reply.status, await reply.read())
            splitter = sse.EventSplitter()
            async for chunk in reply.content.iter_any():
                for event in splitter.feed(chunk):
                    data = sse.json_object(sse.data_of(event) or b"")
                    if "error" in data:
                        raise Refused(500, orjson.dumps(data))
                    if data:
                        yield data

    async def render(self, chat: Json) -> str:
        return typed(await self.post("/apply-template", chat), replies.Rendering).prompt

    async def tokenize(
        self, text: str | list[Any], *, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        body = {"content": text, "add_special": add_special, "parse_special": parse_special}
        return typed(await self.post("/tokenize", body), replies.Tokenized).tokens

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return typed(await self.post("/detokenize", {"tokens": list(tokens)}), replies.Detokenized).content

    async def count_tokens(self, path: str, body: Json) -> int:
        """Has the server count a request's prompt tokens. Raises Refused on a build that lacks the route."""
        return typed(await self.post(path, body), replies.TokenCount).input_tokens

    async def slots(self) -> list[replies.Slot]:
        return typed(await self.get("/slots"), list[replies.Slot])

    async def adapters(self) -> list[replies.Adapter]:
        try:
            return typed(await self.get("/lora-adapters"), list[replies.Adapter])
        except Refused:
            return []

    async def prefill(
        self,
        prompt: object,
        slot: int | None,
        options: Json | None = None,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> Prefilled:
        """Has the server compute `prompt` with no reply, so that a slot holds exactly its tokens.

        Returns the slot, the token counts, the time taken and any log-probabilities. With `slot` None the server picks
        the slot. `on_progress` gets the numbers of tokens reused and of tokens held so far.
        """
        body = {
            "prompt": prompt,
            "id_slot": -1 if slot is None else slot,
            "n_predict": 0,
            "cache_prompt": True,
            "n_cache_reuse": 0,  # shifted state is only approximate
            # One token is sampled all the same, and half a character would hide its logprobs.
            "logit_bias": [["a", 100]],
            "return_progress": True,
            "response_fields": ["id_slot", "timings", "stop"],
        }
        result = None
        logprobs, ends = {}, []
        async with aclosing(self.stream("/completion", body | (options or {}))) as events:
            async for data in events:
                event = typed(data, replies.Completion)
                if progress := event.prompt_progress:
                    ends.append(progress.processed)
                    if on_progress:
                        on_progress(progress.cache, progress.processed)
                for token in event.completion_probabilities:
                    logprobs = {top.id: top.logprob for top in token.top_logprobs}
                if event.stop and (spent := event.timings):
                    seconds = spent.prompt_ms / 1e3
                    result = Prefilled(event.id_slot, spent.cache_n, spent.prompt_n, seconds, logprobs, tuple(ends))
        if result is None:
            raise Unreachable(f"{self.url}: the reply to a prefill was cut short")
        return result

    async def logits_are_finite(self, prompt: object, slot: int | None, options: Json | None = None) -> bool:
        body = {
            "prompt": prompt,
            "id_slot": -1 if slot is None else slot,
            "n_predict": 1,
            "n_probs": 1,
            "response_fields": ["completion_probabilities"],
        }
        reply = typed(await self.post("/completion", body | (options or {})), replies.Completion)
        return all(token.logprob is not None for token in reply.completion_probabilities)

    async def can_save(self) -> bool:
        """Tells whether the server can save slots.

        It asks for an action that does not exist: a server that can save answers 400, and any other 501.
        """
        try:
            await self.post("/slots/0?action=none", {})
        except Refused as refusal:
            return refusal.status == 400
        return False

    async def overwrite(self, slot: int) -> Prefilled:
        """Replaces what a slot holds by prefilling a one-token prompt, and returns that prefill's result.

        On older builds nothing else drops the slot's checkpoints, the saved states that it can roll back to.
        """
        return await self.prefill([0], slot, {"cache_prompt": False})

    async def erase(self, slot: int) -> int:
        return (await self._act(slot, "erase", {})).n_erased

    async def save(self, slot: int, name: str) -> Transferred:
        reply = await self._act(slot, "save", {"filename": name})
        if not reply.n_written:  # how older builds report a failure
            raise Refused(500, orjson.dumps({"error": {"message": "Unable to save slot"}}))
        return Transferred(reply.n_saved, reply.n_written, (reply.timings or replies.Timings()).save_ms / 1e3)

    async def restore(self, slot: int, name: str) -> Transferred:
        """Loads a snapshot file into a slot.

        This is safe only after `overwrite` and `erase`: a checkpoint left in the slot would corrupt later answers.
        """
        reply = await self._act(slot, "restore", {"filename": name})
        return Transferred(reply.n_restored, reply.n_read, (reply.timings or replies.Timings()).restore_ms / 1e3)

    async def _act(self, slot: int, action: str, body: Json) -> replies.SlotAction:
        return typed(await self.post(f"/slots/{slot}?action={action}", body), replies.SlotAction)

    @asynccontextmanager
    async def _posting(self, path: str, body: Json) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Content-Type": "application/json", **self.credentials, **(NO_REUSE if body.get("stream") else {})}
        payload = msgspec.json.encode(body | {"model": self.model} if self.model else body)
        if self.model:
            path += ("&" if "?" in path else "?") + "autoload=false"
        async with self.open("POST", path, headers, payload) as reply:
            yield reply


async def _read_json(reply: aiohttp.ClientResponse) -> Any:
    body = await reply.read()
    if reply.status == 200:
        try:
            return orjson.loads(body)
        except orjson.JSONDecodeError:
            pass
    raise Refused(reply.status, body, reply.headers)


def _cause(error: aiohttp.ClientError) -> str:
    if isinstance(error, asyncio.TimeoutError):
        return "the connection timed out"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"its certificate is not trusted: {error.certificate_error}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "connection refused" if isinstance(error.os_error, ConnectionRefusedError) else str(error.os_error)
    return "the connection broke"
