"""Times a few short turns of one growing conversation, by the server's own clock."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from proxy.commands.tune.answers import next_tokens
from proxy.commands.tune.launcher import Dropped
from proxy.commands.tune.ngrams import Ngrams
from proxy.commands.tune.setups import Setup
from proxy.commands.tune.work import Prompts
from proxy.llama import replies
from proxy.llama.client import Json, Llama, typed

_LAST_REPLY_TOKENS, _FEWEST_PLAIN_STEPS = 16, 3


class Size(NamedTuple):
    """The tokens of a trial's long prefill, of each of its two short ones, and of each of its two replies."""

    long: int
    short: int
    reply: int


class Call(NamedTuple):
    tokens: int
    depth: float  # of its middle token
    seconds: float


class Step(NamedTuple):
    """One pass of the model in a reply, or several that the stream does not tell apart."""

    passes: int
    tokens: int
    drafted: int
    seconds: float


class Turn(NamedTuple):
    prefill: Call
    steps: list[Step]
    depth: float  # of its reply's middle token


@dataclass(frozen=True, slots=True, eq=False)
class Trial:
    setup: Setup
    size: Size
    shallow: Turn
    long: Call
    deep: Turn
    copying: list[Step]  # of a reply that n-grams can draft


async def run_trial(llama: Llama, setup: Setup, size: Size, held: Sequence[int], prompts: Prompts) -> Trial:
    """Times three prefills and two replies on a running server, and returns the timings.

    With n-gram speculation it also times a reply that copies a passage. Each request only extends the tokens that the
    slot holds, which are `held` at first, since not every model can go back to an earlier position.
    """
    tokens = [*held, *prompts.take(size.short)]
    shallow = await _free_turn(llama, tokens, size.reply, setup)
    text = prompts.take(size.long + size.short)
    tokens += text[: size.long]
    long = await llama.prefill(tokens, 0)
    tokens += text[size.long :]
    deep = await _free_turn(llama, tokens, size.reply, setup)
    await next_tokens(llama, tokens)
    copying = await _copy(llama, tokens, setup.ngrams, prompts) if setup.ngrams else []
    return Trial(setup, size, shallow, _call(long.prefilled_tokens, long.reused_tokens, long.seconds), deep, copying)


async def fill_context(llama: Llama, context_tokens: int, prompts: Prompts) -> None:
    """Prefills nearly the whole context and generates a short reply, to test that the server has the memory for it.

    Some of the server's buffers grow only as the context fills.
    """
    tokens = prompts.take(context_tokens - 2 * _LAST_REPLY_TOKENS)
    await _turn(llama, tokens, _LAST_REPLY_TOKENS)
    await next_tokens(llama, tokens)


def is_ngram_step(step: Step, setup: Setup) -> bool:
    return setup.ngrams is not None and step.drafted > (setup.draft.length if setup.draft else 0)


async def _free_turn(llama: Llama, tokens: list[int], reply_tokens: int, setup: Setup) -> Turn:
    """Times one prefill and an unconstrained reply, and returns the timings.

    If n-gram speculation has drafted nearly all of the reply, it generates a few more tokens that cannot be drafted, so
    that ordinary generation is timed too.
    """
    turn = await _turn(llama, tokens, reply_tokens)
    if setup.ngrams and sum(not is_ngram_step(step, setup) for step in turn.steps) < _FEWEST_PLAIN_STEPS:
        only_new = {"presence_penalty": 100, "repeat_last_n": len(tokens)}
        turn.steps.extend((await _turn(llama, tokens, _LAST_REPLY_TOKENS, only_new)).steps)
    return turn


async def _turn(llama: Llama, tokens: list[int], reply_tokens: int, options: Json | None = None) -> Turn:
    """Has the server prefill `tokens` and generate a reply, and returns the times of the prefill and the reply's steps.

    The reply uses the server command's own sampling settings, and is appended to `tokens`.
    """
    body = {
        "prompt": list(tokens),
        "id_slot": 0,
        "n_predict": reply_tokens,
        "cache_prompt": True,
        "ignore_eos": True,
        "stop": ["\u2042\u2042"],  # which no text holds; it replaces the command's own stop words
        "return_tokens": True,
        "timings_per_token": True,
        "response_fields": ["timings", "stop"],
    }
    start = len(tokens)
    marks: dict[float, replies.Timings] = {}  # the tokens of one pass all carry the same time
    async with aclosing(llama.stream("/completion", body | (options or {}))) as events:
        async for data in events:
            event = typed(data, replies.Completion)
            tokens += [] if event.stop else event.tokens
            if event.timings and event.timings.predicted_n:
                marks[event.timings.predicted_ms] = event.timings
    steps = [
        _step(before, after) for before, after in pairwise(marks.values()) if after.predicted_n > before.predicted_n
    ]
    if not steps:
        raise Dropped("it gave no reply with timings")
    last = marks[max(marks)]
    return Turn(_call(last.prompt_n, last.cache_n, last.prompt_ms / 1e3), steps, (start + len(tokens)) / 2)


async def _copy(llama: Llama, tokens: list[int], drafter: Ngrams, prompts: Prompts) -> list[Step]:
    """Times n-gram speculation by making the model copy a passage, and returns the timings of the reply's steps.

    One draft is accepted whole and the next is rejected early: a grammar holds the model to the passage, while the copy
    in the prompt has a foreign token in it, which the reply may not use.
    """
    lead, whole = drafter.match, drafter.length + 1
    parting = lead + 1 + whole + whole // 4
    passage = prompts.passage(parting + whole + 1)
    foreign = next(token for token in range(max(passage), -1, -1) if token not in passage)
    tokens += [*passage[:parting], foreign, *passage[parting:], *passage[:lead]]
    grammar = "root ::= " + " ".join(f"<[{token}]>" for token in passage[lead : parting + 1])
    options = {"grammar": grammar, "logit_bias": [[foreign, False]], "temperature": 0, "ignore_eos": False}
    return (await _turn(llama, tokens, 3 * whole, options)).steps


def _call(tokens: int, reused: int, seconds: float) -> Call:
    return Call(max(1, tokens), reused + tokens / 2, seconds)


def _step(before: replies.Timings, after: replies.Timings) -> Step:
    tokens, accepted = after.predicted_n - before.predicted_n, after.draft_n_accepted - before.draft_n_accepted
    seconds = (after.predicted_ms - before.predicted_ms) / 1e3
    return Step(max(1, tokens - accepted), tokens, after.draft_n - before.draft_n, seconds)
