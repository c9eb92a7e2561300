"""What a server did, by its own counters, and the least that it could have done."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from policies.prompts.tokens import common_prefix, pack
from proxy.commands.bench.script import Turn
from proxy.llama.client import Json, Llama, Refused


class BenchError(Exception):
    """The benchmark cannot run as asked. The message says what to change."""


@dataclass(frozen=True)
class Counters:
    prefilled: int
    decode_calls: int

    def since(self, earlier: "Counters") -> "Counters":
        return Counters(self.prefilled - earlier.prefilled, self.decode_calls - earlier.decode_calls)


async def read_counters(server: Llama, *, refuses_proxy: bool = False) -> Counters:
    async with server.open("GET", "/metrics", server.credentials, None) as reply:
        body = await reply.read()
    if reply.status == 501:
        raise BenchError(f"{server.url} does not count what it prefills: start llama-server with --metrics")
    if reply.status != 200:
        raise Refused(reply.status, body)
    if refuses_proxy and b"usher_requests_total" in body:
        raise BenchError("give the URL of llama-server itself, not of a proxy")
    return parse_counters(body.decode(errors="replace"))


def parse_counters(metrics: str) -> Counters:
    def counter(name: str) -> int:
        if not (found := re.search(rf"^llamacpp:{name}(?:{{.*}})? (\S+)", metrics, re.MULTILINE)):
            raise BenchError(f"/metrics has no llamacpp:{name}: give the URL of llama-server itself, not of a proxy")
        return round(float(found[1]))  # from a million on it is printed as 1.23457e+06

    return Counters(counter("prompt_tokens_total"), counter("n_decode_total"))


async def tokenized_prompts(server: Llama, turns: Iterable[Turn]) -> list[list[int]]:
    return [await server.tokenize(await server.render(turn.body)) for turn in turns]


async def new_tokens(server: Llama, body: Json) -> int:
    *earlier, last = body["messages"]
    other = body | {"messages": [*earlier, last | {"content": "?"}]}
    prompt, variant = await tokenized_prompts(server, [Turn(body), Turn(other)])
    return len(prompt) - common_prefix(pack(prompt), pack(variant))


def trie_size(prompts: Iterable[Sequence[int]]) -> int:
    """Returns the fewest tokens that must be prefilled for all these prompts, by counting each shared prefix once.

    The prompts are sorted, since each then shares most with the prompt before it.
    """
    ordered = [pack(), *sorted(map(pack, prompts))]
    return sum(len(prompt) - common_prefix(previous, prompt) for previous, prompt in pairwise(ordered))
