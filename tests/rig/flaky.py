"""A tap that spoils one answer in a known share of a soak's runs, as a flaky GPU would and a CPU never does.

`python -m tests.rig.flaky UPSTREAM --port PORT` spoils every run whose number PLANT_EVERY divides.
The server must have two slots and be able to save them.
"""

import argparse
import os
import signal
from itertools import cycle
from types import SimpleNamespace

import aiohttp
import orjson
from aiohttp import web

from tests.rig.tap import Tap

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

    async def hook(self, call):
        if b'"n_probs"' not in call.raw or (fault := self.next_fault(call.body)) is None:
            return None
        async with aiohttp.request("POST", self.upstream + call.target, data=call.raw) as reply:
            body = await reply.read()
        if fault == "error":
            return web.json_response({"error": {"message": "Compute error."}}, status=500)
        return web.Response(body=spoil(body, fault))


def spoil(body, fault):
    answer = orjson.loads(body)
    for token in answer["completion_probabilities"][0]["top_logprobs"]:
        token["logprob"] = None if fault == "null" else token["logprob"] - 1
    return orjson.dumps(answer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("upstream")
    parser.add_argument("--port", type=int)
    options, _ = parser.parse_known_args()
    tap = Tap(SimpleNamespace(url=options.upstream), options.port)
    tap.hook = Planter(options.upstream, int(os.environ.get("PLANT_EVERY", 0))).hook
    with tap:
        signal.pause()
