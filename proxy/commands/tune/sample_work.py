"""The work of a typical coding agent, for someone who has none on record.

Its sizes follow 675 recorded Claude Code sessions (Callan Fox of WEKA, github.com/callanjfox/kv-cache-tester). Its text
is this package's own source: the agent reads a file, thinks in the words of comments, edits, and writes new code.
"""

import math
import random
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import NormalDist

from proxy.commands.tune.markup import Markup
from proxy.commands.tune.work import Conversation, Request
from proxy.llama.client import Llama

_TOOL_RESULT_TOKENS, _REPLY_TOKENS = (296, 3097), (217, 880)  # the median and the 90th percentile
_LONGEST_PROMPT_TOKENS = 200_000
_WHOLE_PROMPT_EVERY = 35  # requests; one starts a session, or follows a change of the prompt's start
_REQUESTS, _CONVERSATIONS, _FILES_READ = 700, 6, 5
_SENTENCES, _EDITED_LINES, _NEW_LINES = 6, 11, 12
_SENTENCE = re.compile(r'"""([A-Z].{40,}?\.)')


def sample_requests(context_tokens: int) -> list[Request]:
    """Returns the token counts of a made-up list of typical agent requests, with prompts of all lengths that fit.

    They stand for a context that fills up again and again.
    """
    rng, room, requests = random.Random(0), min(context_tokens, _LONGEST_PROMPT_TOKENS), []
    for number in range(_REQUESTS):
        prompt = round(room * rng.uniform(0.15, 0.85))
        new = prompt if number % _WHOLE_PROMPT_EVERY == 0 else min(_draw(rng, *_TOOL_RESULT_TOKENS), prompt // 2)
        requests.append(Request(prompt - new, new, min(_draw(rng, *_REPLY_TOKENS), room - prompt)))
    return requests


async def sample_conversations(llama: Llama, markup: Markup) -> list[Conversation]:
    rng, conversations = random.Random(0), []
    sources = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parents[2].rglob("*.py"))]
    files = [source for source in sources if 50 <= source.count("\n") <= 200]
    rng.shuffle(files)
    read, unread = files[: _CONVERSATIONS * _FILES_READ], files[_CONVERSATIONS * _FILES_READ :]
    thoughts = [sentence for source in sources if source not in read for sentence in _SENTENCE.findall(source)]
    for number in range(_CONVERSATIONS):
        tokens: list[int] = []
        replies = []
        for source in read[number::_CONVERSATIONS]:
            for result, reply in _steps(source, rng.choice(unread), thoughts, rng):
                tokens += await llama.tokenize(result, add_special=False, parse_special=False) + markup.before_reply
                said = await llama.tokenize(reply, add_special=False, parse_special=False)
                replies.append(range(len(tokens), len(tokens) + len(said)))
                tokens += said + markup.after_reply
        conversations.append(Conversation(tokens, replies))
    return conversations


def _steps(source: str, other: str, thoughts: list[str], rng: random.Random) -> Iterator[tuple[str, str]]:
    """Yields three made-up (prompt, reply) pairs, in which an agent edits a source file, adds code and explains."""

    def think() -> str:
        return " ".join(rng.sample(thoughts, _SENTENCES))

    def passage(text: str, count: int) -> list[str]:
        lines = text.splitlines()
        start = rng.randrange(len(lines) // 4, len(lines) - count)
        return lines[start : start + count]

    old, added = passage(source, _EDITED_LINES), passage(other, _NEW_LINES + 2)
    new = [*old[: len(old) // 2], *added[_NEW_LINES:], *old[len(old) // 2 + 1 :]]
    edit = "\n".join(["Replace:", *old, "With:", *new])
    yield f"{source}\nReview this file, and mend what is wrong.", f"{think()}\n{edit}"
    yield "The edit is made. Now write the code that is still missing.", "\n".join([think(), *added[:_NEW_LINES]])
    yield "All tests pass. Explain what you have changed, and why.", think()


def _draw(rng: random.Random, median: int, high: int) -> int:
    spread = math.log(high / median) / NormalDist().inv_cdf(0.9)
    return max(1, round(rng.lognormvariate(math.log(median), spread)))
