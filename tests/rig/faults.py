"""A relay that spoils one answer in a known share of a soak's runs, as a flaky GPU would and a CPU never does.

`python -m tests.rig.faults UPSTREAM --host HOST --port PORT` spoils every run whose number PLANT_EVERY divides.
The server must have two slots and be able to save them.
"""

import argparse
import os
from itertools import cycle

import aiohttp
import orjson
from aiohttp import web

# A run asks for log-probabilities six times. These are the positions of the answers that each case is judged by.
ROLLBACK, SPLIT_BATCHES, PARALLEL_SLOTS, SAVE_RESTORE = 1, 2, 4, 5
FAULTS = [(ROLLBACK, "null"), (SPLIT_BATCHES, "shift"), (PARALLEL_SLOTS, "error"), (SAVE_RESTORE, "shift")]


class Planter:
    def __init__(self, upstream, every):
        self.upstream, self.every = upstream, every
        self.faults = cycle(FAULTS)
        self.run = self.position = 0
        self.fault = None

    def next_fault(self, body):
        """The kind of fault for the reply to this request, if any."""
        if body["n_predict"] > 1:  # only a run's first request generates
            self.run, self.position = self.run + 1, 0
            self.fault = next(self.faults) if self.every and self.run % self.every == 0 else None
        else:
            self.position += 1
        return self.fault[1] if self.fault and self.fault[0] == self.position else None

    async def relay(self, request):
        sent = await request.read()
        fault = self.next_fault(orjson.loads(sent)) if b'"n_probs"' in sent else None
        async with aiohttp.request(request.method, self.upstream + request.path_qs, data=sent or None) as reply:
            body = await reply.read()
        if fault == "error":
            return web.json_response({"error": {"message": "Compute error."}}, status=500)
        return web.Response(status=reply.status, body=spoil(body, fault) if fault else body)


def spoil(body, fault):
    answer = orjson.loads(body)
    for token in answer["completion_probabilities"][0]["top_logprobs"]:
        token["logprob"] = None if fault == "null" else token["logprob"] - 1
    return orjson.dumps(answer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("upstream")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int)
    options, _ = parser.parse_known_args()
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", Planter(options.upstream, int(os.environ.get("PLANT_EVERY", 0))).relay)
    web.run_app(app, host=options.host, port=options.port, print=None)
