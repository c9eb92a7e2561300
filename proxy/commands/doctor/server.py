"""The server under examination: whether it may be examined, and the safe ways to use its slots."""

import asyncio
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from yarl import URL

from policies.calls import Prefilled
from proxy.commands.doctor.answers import Answer
from proxy.commands.doctor.report import DoctorError, Inconclusive
from proxy.llama.client import Json, Llama, Refused, ServerError, Unreachable

SNAPSHOT = "usher-doctor.bin"
_CONNECT_TIMEOUT_S = 60
_WORDS = (
    "the file was read and then written again with one more line so that every test could pass before we move on to "
    "a new function which takes two numbers from this list or returns an error when it is empty"
)


@dataclass
class ExaminedServer:
    llama: Llama
    props: Json
    slots: list[int]  # the slots that were idle at the start, or all if none was; no other is ever pinned
    words: list[int]
    force: bool
    shows_slots: bool
    may_speculate: bool
    # Fresh prompts every time, or the server's RAM cache would still hold those of the last examination.
    rng: random.Random = field(default_factory=random.Random)
    has_saved: bool = False

    @property
    def context(self) -> int:
        return int(self.props["default_generation_settings"]["n_ctx"])

    @property
    def total_slots(self) -> int:
        return int(self.props["total_slots"])

    def prompt(self, length: int) -> list[int]:
        return self.rng.choices(self.words, k=length)

    def two_slots(self) -> tuple[int, int]:
        if len(self.slots) < 2:
            raise Inconclusive("it needs two idle slots")
        return self.slots[0], self.slots[1]

    async def claim(self, slot: int) -> int:
        """Waits until a slot is idle, and returns its id. Without `--force`, a busy slot raises DoctorError instead.

        A request that names a busy slot in `id_slot` can leak its prompt into someone else's answer.
        """
        while await self.is_busy(slot):
            if not self.force:
                raise DoctorError("Another client began to use the server. Try again when it is idle, or add --force.")
            await asyncio.sleep(0.25)
        return slot

    async def is_busy(self, slot: int) -> bool:
        return self.shows_slots and bool((await self.llama.get("/slots"))[slot]["is_processing"])

    async def prefill(self, tokens: Sequence[int], slot: int, *, cold: bool = False) -> Prefilled:
        return await self.llama.prefill(tokens, await self.claim(slot), {"cache_prompt": not cold})

    async def ask(self, tokens: Sequence[int], slot: int, *, cold: bool = False, generate: int = 1) -> Answer:
        body = {
            "prompt": list(tokens),
            "id_slot": await self.claim(slot),
            "cache_prompt": not cold,
            "n_probs": 20,
            "post_sampling_probs": False,
            "response_fields": ["completion_probabilities", "timings"],
        }
        return Answer.parse(await self.llama.post("/completion", body | self.generating(generate)))

    def generating(self, tokens: int) -> Json:
        """Returns the request fields that make the server generate `tokens` tokens, each forced to be the same word.

        A whole word is forced since the server reports nothing for a token that is half a character. The reported
        log-probabilities stay the model's own.
        """
        return {"n_predict": tokens, "temperature": 0, "logit_bias": [[self.words[1], 1000]]}

    async def overwrite(self, slot: int) -> None:
        await self.llama.overwrite(await self.claim(slot))

    async def save(self, slot: int) -> None:
        await self.llama.save(await self.claim(slot), SNAPSHOT)
        self.has_saved = True

    async def restore(self, slot: int, *, drop_checkpoints: bool = True) -> None:
        if drop_checkpoints:
            await self.overwrite(slot)
        await self.llama.erase(await self.claim(slot))  # some builds abort on a restore without this
        await self.llama.restore(slot, SNAPSHOT)

    async def discharge(self) -> None:
        """Cleans up after `usher doctor`: overwrites the slots that it used, and shrinks the slot file that it saved.

        Overwriting drops the checkpoints that the tests left. The file is saved again nearly empty, since the server
        has no route that deletes it.
        """
        with suppress(ServerError):  # the report matters more
            for slot in self.slots:
                await self.overwrite(slot)
            if self.has_saved:
                await self.save(self.slots[0])


async def server_behind(proxy: Llama) -> str | None:
    """Returns the URL of the server behind a llama-usher proxy, or None if the address is no such proxy.

    Raises DoctorError if the proxy has several servers, so that one must be named, or if its server is out of reach.
    """
    try:
        urls = [str(each["url"]) for each in (await proxy.get_soon("/usher/status"))["upstreams"]]
    except (ServerError, TypeError, KeyError):
        return None
    is_private = [URL(url).host in ("127.0.0.1", "localhost", "::1") for url in (proxy.url, *urls)]
    if len(urls) == 1 and (is_private[0] or not is_private[1]):
        return urls[0]
    commands = " or ".join(f"`usher doctor --upstream {url}`" for url in urls)
    raise DoctorError(f"{proxy.url} is llama-usher. To examine a server behind it, run {commands} on its machine.")


async def connect(llama: Llama, force: bool) -> ExaminedServer:
    """Reads a server's properties and slots, and returns it ready to be examined. Nothing on it is changed.

    Raises DoctorError, with the cause, for a server that cannot be examined.
    """
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            props = await _read_props(llama)
            states = await _read_slots(llama)
            words = list(dict.fromkeys(await llama.tokenize(_WORDS, add_special=False)))
    except TimeoutError:
        raise DoctorError(f"{llama.url} did not answer in {_CONNECT_TIMEOUT_S} s. It is very busy, or stuck.") from None
    except Unreachable as error:
        raise DoctorError(f"Cannot reach {error}. Start llama-server, or name it with --upstream.") from None
    except Refused as refusal:
        raise DoctorError(_explain(llama, refusal)) from None
    every = list(range(props["total_slots"]))
    busy = [state["id"] for state in states or [] if state["is_processing"]]
    if states is None and not force:
        raise DoctorError("The server hides its slots (--no-slots), so it may be busy. If it is idle, add --force.")
    if busy and not force:
        raise DoctorError(
            f"The server is busy: {len(busy)} of {len(every)} slots are working. "
            "The doctor overwrites slots, so try again when it is idle, or add --force."
        )
    idle = [slot for slot in every if slot not in busy] or every
    may_speculate = states is None or any(state.get("speculative") for state in states)
    return ExaminedServer(llama, props, idle, words, force, states is not None, may_speculate)


async def _read_props(llama: Llama) -> Json:
    props = await llama.get("/props")
    if isinstance(props, dict) and props.get("role") == "router":
        names = ", ".join(model["id"] for model in (await llama.get("/models"))["data"])
        raise DoctorError(f"{llama.url} is in router mode. Choose a loaded model with --model. It offers: {names}.")
    match props:
        case {"total_slots": int(), "default_generation_settings": {"n_ctx": int()}}:
            return dict(props)
    raise DoctorError(f"{llama.url} is not a llama-server: its /props names no slots.")


async def _read_slots(llama: Llama) -> list[Json] | None:
    try:
        return list(await llama.get("/slots"))
    except Refused as refusal:
        if refusal.status != 501:
            raise
        return None


def _explain(llama: Llama, refusal: Refused) -> str:
    if refusal.status in (401, 403):
        problem = "refused the API key" if llama.credentials else "needs an API key"
        return f"{llama.url} {problem}. Give its key with --upstream-api-key or USHER_UPSTREAM_API_KEY."
    if refusal.status == 503 and "loading" in refusal.message.lower():
        return f"{llama.url} is still loading its model. Try again when its /health answers 200."
    if llama.model and refusal.status == 400:
        return (
            f"{llama.url} cannot serve --model {llama.model}: {refusal.message}. Choose a loaded one from its /models."
        )
    if refusal.status >= 500:
        return f"{llama.url} is not working: it answered {refusal}."
    return f"{llama.url} is not a llama-server: it answered {refusal} where one sends its properties as JSON."
