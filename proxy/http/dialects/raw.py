"""Prompts without messages: `/completion`, `/v1/completions` and `/infill`."""

import msgspec

from policies.prompts.fingerprint import Json, raw_fingerprint
from proxy.http.dialects.base import Dialect, Prompt, Reply
from proxy.llama.client import Llama


class Completion(Dialect):
    name = "completion"

    def prompt(self, body: Json) -> Prompt | None:
        prompt = body["prompt"]
        if isinstance(prompt, list) and len(prompt) > 1 and not any(isinstance(item, int) for item in prompt):
            return None
        fingerprint = raw_fingerprint(prompt if isinstance(prompt, str) else msgspec.json.encode(prompt).decode())
        is_plain = isinstance(prompt, str) or (isinstance(prompt, list) and all(type(t) is int for t in prompt))
        return Prompt(fingerprint, {"prompt": prompt} if is_plain and not body.get("return_progress") else None)

    async def count(self, llama: Llama, path: str, body: Json) -> int:
        prompt = body.get("prompt")
        if isinstance(prompt, list) and all(isinstance(item, int) for item in prompt):
            return len(prompt)
        is_plain = isinstance(prompt, str) and "input_prefix" not in body
        return len(await llama.tokenize(str(prompt) if is_plain else msgspec.json.encode(body).decode()))

    def read_event(self, data: Json, reply: Reply) -> str:
        reply.read_timings(data.get("timings"))
        choices = data.get("choices") or ()
        reply.is_finished |= bool(data.get("stop")) or any(choice.get("finish_reason") for choice in choices)
        reply.was_cut_off |= data.get("stop_type") == "limit" or any(
            c.get("finish_reason") == "length" for c in choices
        )
        # `response_fields` can strip the last event of all that marks it.
        reply.is_finished |= bool(data) and "stop" not in data and "choices" not in data
        return str(data.get("content") or "".join(choice.get("text") or "" for choice in choices))

    def read_body(self, data: Json, reply: Reply) -> str:
        return self.read_event(data, reply)


class Infill(Completion):
    name = "infill"

    def prompt(self, body: Json) -> Prompt | None:
        extra = msgspec.json.encode(body.get("input_extra")).decode()
        return Prompt(raw_fingerprint(extra + body["input_prefix"] + (body.get("prompt") or "")))
