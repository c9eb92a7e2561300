"""A stand-in for llama-server that costs almost nothing, to measure the proxy's own cost.

`python -m tests.rig.fake --port P --slots N [--token-delay S]`. A token is four characters.
"""

import argparse
import asyncio
import itertools
import re
import zlib

import orjson
import uvloop
from aiohttp import web

from proxy.llama import sse


def reply(body, status=200):
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


class Fake:
    def __init__(self, slot_count, token_delay_s):
        self.slots = [{"id": i, "is_processing": False} for i in range(slot_count)]
        self.token_delay_s = token_delay_s
        self.task_ids = itertools.count()

    def application(self):
        props = {"total_slots": len(self.slots), "default_generation_settings": {"n_ctx": 2**24}, "model_path": "fake"}
        fixed = {"/health": {"status": "ok"}, "/props": props, "/v1/models": {"data": [{"id": "fake"}]}}

        async def get(request):
            return reply(self.slots if request.path == "/slots" else fixed[request.path])

        application = web.Application(client_max_size=2**28)
        application.add_routes([web.get(path, get) for path in (*fixed, "/slots")])
        application.add_routes([web.post(path, self.text) for path in ("/apply-template", "/tokenize", "/detokenize")])
        application.add_routes([web.post(path, self.complete) for path in ("/completion", "/v1/chat/completions")])
        return application

    async def text(self, request):
        body = orjson.loads(await request.read())
        if "messages" in body:
            return reply({"prompt": "".join(f"<{m['role']}>{m['content']}" for m in body["messages"]) + "<assistant>"})
        if "tokens" in body:
            return reply({"content": ""})
        text = body["content"].encode()
        return reply({"tokens": [zlib.crc32(text[i : i + 4]) % 50000 for i in range(0, len(text), 4)]})

    async def complete(self, request):
        raw = await request.read()
        ends = raw[:200] + raw[-300:]  # parsing the body would be most of what a benchmark measures

        def field(name, default):
            found = re.findall(rb'"%b": ?(-?\d+|true)' % name, ends)
            return orjson.loads(found[-1]) if found else default

        wanted = field(b"id_slot", -1)
        while not (idle := [s for s in self.slots if not s["is_processing"] and wanted in (-1, s["id"])]):
            await asyncio.sleep(0.01)
        slot = min(idle, key=lambda slot: slot.get("id_task", -1))
        size = raw.count(b",") if request.path == "/completion" else len(raw) // 4
        slot.update(is_processing=True, id_task=next(self.task_ids), n_prompt_tokens=size)
        try:
            count = 0 if request.path == "/completion" else field(b"max_tokens", 1)
            timings = {"cache_n": size - 1, "prompt_n": 1, "prompt_ms": 1, "predicted_n": count, "predicted_ms": 1}
            last = {"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}], "timings": timings}
            if not field(b"stream", False):
                last["choices"][0]["message"] = {"role": "assistant", "content": "fake"}
                return reply(last)
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            for number in range(count):
                await response.write(sse.encode({"choices": [{"index": 0, "delta": {"content": f" t{number}"}}]}))
                if self.token_delay_s:
                    await asyncio.sleep(self.token_delay_s)
            slot["is_processing"], slot_id, slot = False, slot["id"], {}
            await response.write_eof(sse.encode(last | {"stop": True, "id_slot": slot_id}) + b"data: [DONE]\n\n")
            return response
        finally:
            slot["is_processing"] = False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--slots", type=int, default=4)
    parser.add_argument("--token-delay", type=float, default=0.0)
    arguments = parser.parse_args()
    application = Fake(arguments.slots, arguments.token_delay).application()
    options = {"host": "127.0.0.1", "port": arguments.port, "backlog": 4096, "handler_cancellation": True}
    web.run_app(application, access_log=None, loop=uvloop.new_event_loop(), **options)
