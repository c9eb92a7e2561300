"""One loaded model on one server: how to reach it, and what it says about itself."""

import asyncio
import hashlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from policies.prompts import Json
from policies.server_settings import ServerSettings
from policies.slots import Reading
from policies.traits import Traits
from proxy.gguf_header import sliding_window
from proxy.llama import Llama, Refused
from proxy.rendering import Renderer
from proxy.settings import Settings
from proxy.store import NAME_PREFIX, Shelf, Store
from proxy.tokenizer import LocalTokenizer
from proxy.trace import Journal

_epochs = itertools.count(1)
_IDENTIFYING_PROPS = ("model_path", "chat_template", "chat_template_tool_use", "build_info")


@dataclass(frozen=True, slots=True)
class Shared:
    """What all upstreams have in common."""

    settings: Settings
    store: Store
    journal: Journal
    tokenizer: LocalTokenizer


class Connection:
    def __init__(
        self, shared: Shared, upstream_index: int, llama: Callable[[], Llama], props: Json, given: ServerSettings | None
    ) -> None:
        """`given` is None where the server's command line is not known."""
        self._given = given
        self.state_settings = given.state_settings if given else None
        self.settings, self.store, self.journal = shared.settings, shared.store, shared.journal
        self._llama = llama
        self._upstream_index = upstream_index
        self.props = props
        self.epoch = next(_epochs)
        self.label = llama().url + (f" ({llama().model})" if llama().model else "")
        self.shelf = Shelf(f"{NAME_PREFIX}{hashlib.sha256(self.label.encode()).hexdigest()[:8]}-")
        self.renderer = Renderer(llama, shared.tokenizer)
        self.adapters: list[Any] = []
        self.unrenderable_routes: set[str] = set()
        self.closed_at = 0.0  # if it closed with calls on their way
        self.calibrating = asyncio.Lock()
        self._answers = itertools.count()

    @property
    def llama(self) -> Llama:
        return self._llama()

    async def read_traits(self) -> Traits:
        self.adapters = await self._read_adapters()
        slot_count = self.props["total_slots"]
        return Traits(
            slot_count=slot_count,
            context_tokens=self.props["default_generation_settings"]["n_ctx"],
            ubatch=self.settings.ubatch,
            can_save=await self.llama.can_save(),
            has_adapters=bool(self.adapters),
            has_projector=any((self.props.get("modalities") or {}).values()),
            clears_idle_slots=False if slot_count == 1 else None,
            shares_pool=True if self._given and self._given.get("--kv-unified") == "1" and slot_count > 1 else None,
            window_tokens=await asyncio.to_thread(sliding_window, Path(self.props.get("model_path") or "")),
        )

    async def read_slots(self) -> tuple[list[Reading], object]:
        """The readings, and a value that changes whenever the server makes progress."""
        slots = await self.llama.get("/slots")
        readings = [Reading(slot["is_processing"], slot.get("id_task"), slot.get("n_prompt_tokens")) for slot in slots]
        if any(reading.is_busy and reading.held_tokens is None for reading in readings):
            # Older builds show no prefill progress, but answer only between two batches.
            return readings, next(self._answers)
        return readings, (readings, [slot.get("next_token") for slot in slots])

    async def reports_slot_sizes(self) -> bool:
        return any(reading.held_tokens is not None for reading in (await self.read_slots())[0])

    def is_described_by(self, props: Json) -> bool:
        return all(props.get(name) == self.props.get(name) for name in (*_IDENTIFYING_PROPS, "total_slots"))

    async def is_unchanged(self) -> bool:
        """A snapshot must not cross a change of model or adapter, even one made behind the proxy's back."""
        has_same_adapters = not self.adapters or await self._read_adapters() == self.adapters
        return has_same_adapters and self.is_described_by(await self.llama.get("/props"))

    def identity(self, probe_file_bytes: int) -> str:
        """The size of the probe's snapshot stands for the cache layout, which the server does not report."""
        props = [self.props.get(name) for name in _IDENTIFYING_PROPS]
        return hashlib.sha256(orjson.dumps([self._upstream_index, props, self.adapters, probe_file_bytes])).hexdigest()

    async def _read_adapters(self) -> list[Any]:
        try:
            return [[adapter["path"], adapter["scale"]] for adapter in await self.llama.get("/lora-adapters")]
        except Refused:
            return []
