"""One loaded model on one server: how to reach it, and what it says about itself."""

import asyncio
import itertools
from collections.abc import Callable
from pathlib import Path

from policies.events import PROBE_TEXT, ModelInfo, Reading
from policies.flags.settings import ServerSettings
from policies.prompts.tokens import pack
from proxy.llama.client import Llama, typed
from proxy.llama.gguf_header import sliding_window
from proxy.llama.replies import Adapter, Props, Slot
from proxy.upstream.provenance import Provenance
from proxy.upstream.rendering import Renderer
from proxy.upstream.template_check import TemplateCheck
from proxy.upstream.tokenizer import LocalTokenizer

_ids = itertools.count(1)


class Connection:
    def __init__(
        self, llama: Callable[[], Llama], props: Props, tokenizer: LocalTokenizer, on_fault: Callable[[str], None]
    ) -> None:
        """Creates the proxy's handle on one model that a server has loaded, from the server's `/props` reply.

        `on_fault(why)` is called when the model turns out to be faulty, and must take the server out of service.
        """
        self._llama, self.props, self.on_fault = llama, props, on_fault
        self.id = next(_ids)
        self.label = llama().url + (f" ({llama().model})" if llama().model else "")
        self.model_name = llama().model or Path(props.model_alias or props.model_path or "").name
        self.context_tokens = props.default_generation_settings.n_ctx if props.default_generation_settings else 0
        self.renderer = Renderer(llama, tokenizer, props.media_marker)
        self.template = TemplateCheck(llama)
        self.unrenderable_routes: set[str] = set()
        self.is_settled = asyncio.Event()  # set once the connection is ready or closed
        self.is_closed = False
        self.busy_until = 0.0  # calls that were on their way at the close may still start until this time
        self.provenance = Provenance()
        self.adapters: list[Adapter] = []
        self._last_slots: list[Slot] = []

    @property
    def llama(self) -> Llama:
        return self._llama()

    async def read_info(self, upstream_index: int, ubatch: int, given: ServerSettings | None) -> ModelInfo:
        """Asks the server about its model, and returns the facts that the proxy's decisions need.

        They include the model's identity, its slot count and context size, and whether slots can be saved. `given`
        holds the server's settings, or is None where its command line is not known.
        """
        self.adapters = await self.llama.adapters()
        return ModelInfo(
            label=self.label,
            identity=(upstream_index, self.props.identity, [[each.path, each.scale] for each in self.adapters]),
            slot_count=self.props.total_slots or 0,
            context_tokens=self.context_tokens,
            ubatch=ubatch,
            probe_tokens=pack(await self.llama.tokenize(PROBE_TEXT)),
            name=self.model_name,
            can_save=await self.llama.can_save(),
            has_adapters=bool(self.adapters),
            has_projector=any((self.props.modalities or {}).values()),
            speculates=any(slot.speculative for slot in self._last_slots),
            window_tokens=await asyncio.to_thread(sliding_window, Path(self.props.model_path or "")),
            settings=given,
        )

    async def read_slots(self) -> tuple[tuple[Reading, ...], bool]:
        """Reads `/slots`, and returns each slot's state and whether the server has progressed since the last read."""
        slots = await self.llama.slots()
        has_changed, self._last_slots = slots != self._last_slots, slots
        # Older builds show no prefill progress, but answer only between two batches.
        has_moved = has_changed or any(slot.is_processing and slot.n_prompt_tokens is None for slot in slots)
        return tuple(Reading(slot.is_processing, slot.id_task, slot.n_prompt_tokens) for slot in slots), has_moved

    def is_described_by(self, props: Props) -> bool:
        return (props.identity, props.total_slots) == (self.props.identity, self.props.total_slots)

    async def is_unchanged(self) -> bool:
        """Asks the server whether it still has the same model, slot count and adapters.

        A snapshot must not cross a change of model or adapter, even one made behind the proxy's back.
        """
        has_same_adapters = not self.adapters or await self.llama.adapters() == self.adapters
        return has_same_adapters and self.is_described_by(typed(await self.llama.get("/props"), Props))
