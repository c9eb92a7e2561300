"""Carries out on a server one operation that the engine has asked for, such as a prefill, a save or a restore."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace

import msgspec

from policies import calls
from policies.calls import Failed, Failure, Result, Transferred
from policies.commands import Send
from policies.events import CallProgressed
from policies.prompts.fingerprint import Json
from proxy import clock
from proxy.llama.client import Refused, Unreachable
from proxy.llama.state_file import layout_of_size, read_layout
from proxy.llama.window_file import UnknownFormat, pad_window, read_window
from proxy.storage.store import Store
from proxy.upstream.connection import Connection
from proxy.upstream.requester import Client


class _TooLittleReuse(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Caller:
    command: Send
    connection: Connection
    store: Store
    client: Client | None
    report: Callable[[CallProgressed], None]

    async def run(self) -> Result:
        try:
            return await self._call()
        except Refused as refusal:
            kind = Failure.OVERFLOW if refusal.is_pool_overflow else Failure.REFUSED
            return Failed(kind, str(refusal), refusal.status)
        except Unreachable as error:
            return self.cut_short(Failure.LOST, str(error))
        except _TooLittleReuse:
            return Failed(Failure.TOO_LITTLE_REUSE)

    def cut_short(self, kind: Failure, message: str = "") -> Failed:
        client = self.client if isinstance(self.command.call, calls.Forward) else None
        return Failed(kind, message, partial=client.answered_so_far() if client else None)

    async def _call(self) -> Result:
        call, slot, llama = self.command.call, self.command.slot, self.connection.llama
        if isinstance(call, calls.Forward):
            assert self.client is not None
            return await self.client.forward(self.command, self.connection)
        if isinstance(call, calls.Prefill):
            return await self._prefill(call)
        assert slot is not None
        if isinstance(call, calls.Erase):
            return calls.Erased(await llama.erase(slot))
        if isinstance(call, calls.CheckLogits):
            prompt = call.prompt or (self.client and await self.client.tokens_to_replay(self.connection, call.run))
            if not prompt:
                return calls.Checked(is_finite=True)
            sent = prompt if isinstance(prompt, str) else await self.connection.renderer.as_prompt(prompt, len(prompt))
            return calls.Checked(await llama.logits_are_finite(sent, slot, self._options(call)))
        if isinstance(call, calls.Save) and call.is_scratch:
            if self.store.folder is not None:
                await self.store.begin(call.name)
            saved = await llama.save(slot, call.name)
            return await self._padded(call, saved) if call.tests_window else await self._measured(call.name, saved)
        if not await self.connection.is_unchanged():
            return Failed(Failure.MODEL_CHANGED)
        if not await self.connection.provenance.still_holds():  # running replies go on; a pause renews the connection
            return Failed(Failure.BAD_FILE, "a file of the model has changed")
        return await self._transfer(call, slot)

    def _options(self, call: calls.Prefill | calls.CheckLogits) -> Json:
        lora = {"lora": msgspec.json.decode(self.command.lora)} if self.command.lora else {}
        return lora | ({} if call.is_cached else {"cache_prompt": False})

    async def _prefill(self, call: calls.Prefill) -> calls.Prefilled:
        connection, client = self.connection, self.client if call.is_for_client else None
        wanted = [
            await connection.renderer.delimiter(call.tokens, call.start, at, call.end) for at in call.checkpoints_at
        ]
        marks = dict(filter(None, wanted))
        options = self._options(call) | {"n_probs": call.logprobs}
        if marks:
            options["message_delimiters"] = [{"role": "user", "delimiter": text} for text in marks.values()]

        def follow(reused: int, held: int) -> None:
            self.report(CallProgressed(self.command.ticket, held - reused))
            if reused < call.min_reuse:
                raise _TooLittleReuse
            if client is not None:
                client.prefill_progressed(reused, held)

        prompt = await connection.renderer.as_prompt(call.tokens, call.end)
        result = await connection.llama.prefill(prompt, self.command.slot, options, follow)
        if client is not None:
            client.prefill_ended(result)
        return replace(result, checkpoints_at=tuple(sorted(marks)))

    async def _transfer(self, call: calls.Save | calls.Restore, slot: int) -> Result:
        llama, is_indexed = self.connection.llama, isinstance(call, calls.Save) and call.is_indexed
        if is_indexed:
            await self.store.begin(call.name)
        elif not await self.store.is_intact(call.name):
            return Failed(Failure.BAD_FILE)
        started_at = clock.now()
        expected_bytes = call.expected_bytes if isinstance(call, calls.Save) else 0
        if is_indexed and not await self.store.wait_for_room(call.name, expected_bytes):
            return Failed(Failure.BAD_FILE, "the disk has too little room")
        moved = await (llama.save if isinstance(call, calls.Save) else llama.restore)(slot, call.name)
        moved = replace(moved, wall_seconds=clock.now() - started_at)
        result = await self._padded(call, moved) if isinstance(call, calls.Save) and call.pads_window else moved
        return await self.store.inspect(call.name, result) if is_indexed and isinstance(result, Transferred) else result

    async def _padded(self, call: calls.Save, saved: Transferred) -> Result:
        """Pads the saved file of a sliding-window model's slot, so that the server will reuse it after a restore.

        Returns the save's result with the file's new size, or a failure if the file cannot be padded. The padding
        counts in the save's time, since whoever waits for the slot also waits for the padding.
        """
        assert self.store.folder is not None
        path, started_at = self.store.folder / call.name, clock.now()
        try:
            window = await asyncio.to_thread(read_window, path) if call.tests_window else None
            tokens = window.tokens if window else call.pads_window
            size_bytes = await asyncio.to_thread(pad_window, path, tokens) if tokens else saved.size_bytes
        except (OSError, UnknownFormat) as error:
            return Failed(Failure.BAD_FILE, str(error))
        took_s = clock.now() - started_at
        saved = replace(saved, seconds=saved.seconds + took_s, wall_seconds=saved.wall_seconds + took_s)
        return replace(saved, size_bytes=size_bytes, window=window)

    async def _measured(self, name: str, saved: Transferred) -> Transferred:
        if (saved := await self.store.inspect(name, saved)).is_seen:
            start = await self.store.take_scratch(name)
            return replace(saved, layout=None if saved.tokens else read_layout(start))
        return replace(saved, layout=layout_of_size(saved.size_bytes, self.connection.props.total_slots or 1))
