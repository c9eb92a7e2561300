"""The sources of forecasts. A new kind of work ahead is one more function in `SOURCES`."""

import contextlib
from collections.abc import Callable, Iterator

from policies.cache import drafts
from policies.cache.slot_cache import Prompt, scope_of
from policies.calls import Answered
from policies.planning.rules import FILLER
from policies.prompts import compaction
from policies.prompts.echo import MARK, UNKNOWN, Guess, after_a_stop, next_history, next_messages
from policies.prompts.fingerprint import CHECKPOINT_DISTANCE, CutPoints, Json, raw_fingerprint, system_count
from policies.prompts.tokens import leading_text, pack
from policies.records import Kind, Snapshot
from policies.state.forecasts import Forecast
from policies.state.jobs import Job
from policies.state.server import Server
from policies.views import Verdict

Exchange = tuple[Job, Answered]
# A source is asked after each reply, and with None once the server is ready. It yields the likeliest forecast first.
Source = Callable[[Exchange | None, Server], Iterator[Forecast]]
_Turn = tuple[Job, Answered, list[Json]]
# Work on a summary starts at this share of the size at which a client compacts. The turns that remain must have enough
# pauses to prefill the whole history again.
_NEAR = 0.5


def next_turn(exchange: Exchange | None, server: Server) -> Iterator[Forecast]:
    """Yields the prompt expected after a finished reply: the history and the reply, as the client will send them back.

    The prediction ends where the unknown next message begins.
    """
    if (turn := _ordinary(exchange)) is not None and (reply := _whole_reply(turn[1])) is not None:
        job, answer, messages = turn
        base = job.prompt
        assert base is not None
        history = next_messages(server.habits.echo(job.request, reply), messages, reply)
        guess = Guess(base.source, history, job.size_tokens + answer.reply_tokens - 1)
        yield Forecast(Prompt(base.fingerprint, guess), job.scope, job.party, job.conversation, base)


def steering(exchange: Exchange | None, server: Server) -> Iterator[Forecast]:
    """Yields the prompt expected after a user has stopped a reply, with as much of that reply as their client keeps.

    The prediction ends where the user's next words begin.
    """
    if (turn := _ordinary(exchange)) is None or not (shape := turn[0].request.hints.stopped_reply):
        return
    job, answer, messages = turn
    if job.prompt is not None and answer.message is None and job.attempts[-1].verdict is Verdict.LEFT:
        history = after_a_stop(shape, next_history(server.habits.echo(job.request), messages), answer.begun)
        prompt = Prompt(job.prompt.fingerprint, Guess(job.prompt.source, history))
        yield Forecast(prompt, job.scope, job.party, job.conversation, job.prompt, follows_a_stop=True)


def after_summary(exchange: Exchange | None, server: Server) -> Iterator[Forecast]:
    """Yields the prompt that a client is expected to send once the model has written a summary of its history."""
    if exchange is None or not (request := exchange[0].request).hints.is_summary or not request.hints.compaction:
        return
    last = server.habits.summed_up_by(request)
    if last is not None and last.summaries and last.request.messages and last.request.source:
        history = next_history(server.habits.echo(last.request), last.request.messages, last.reply)
        messages = compaction.after_summary(request.hints.compaction, history, last.summaries)
        prompt = Prompt(raw_fingerprint(""), Guess(last.request.source, messages))
        yield Forecast(prompt, exchange[0].scope, request.party, last.conversation)


def before_summary(exchange: Exchange | None, server: Server) -> Iterator[Forecast]:
    """Yields the prompts expected around a compaction: the request for a summary, and the start of the prompt after it.

    The request for a summary is predicted only once the history nears the size at which the client compacts.
    """
    if (turn := _ordinary(exchange)) is None or (shape := turn[0].request.hints.compaction) is None:
        return
    job, history = turn[0], _settled_history(turn, server)
    source, earlier = job.request.source, server.habits.summary_requests.get(job.party)
    is_near = job.size_tokens >= _NEAR * shape.at_share * server.info.context_tokens
    if is_near and shape.drops_tools:
        yield _aside("summary", Guess(source, [*history, UNKNOWN], has_tools=False), job)
    elif is_near and shape.flat and earlier and earlier.messages:
        # Only an earlier request for a summary shows the system prompt of such a request.
        quoted = UNKNOWN | {"content": compaction.flat_text(shape, history) + MARK}
        yield _aside("summary", Guess(earlier.source, [*earlier.messages[:-1], quoted]), job)
    if turn[1].tool_arguments is None:  # this prompt is not urgent, and a user's pauses are longer than a tool's
        yield _aside("after summary", Guess(source, compaction.after_summary(shape, history, ())), job)


def other_mode(exchange: Exchange | None, server: Server) -> Iterator[Forecast]:
    """Yields the prompt expected if the user switches the agent's mode, as from planning to building.

    That prompt is the present history under the other mode's system prompt and tools.
    """
    if (turn := _ordinary(exchange)) is None or turn[1].tool_arguments is not None:
        return
    if (other := server.habits.other_mode(turn[0].request, server.now)) is not None and other.messages:
        history = _settled_history(turn, server)
        messages = [*other.messages[: system_count(other.messages)], *history[system_count(history) :], UNKNOWN]
        yield _aside("mode", Guess(other.source, messages), turn[0])


def _ordinary(exchange: Exchange | None) -> _Turn | None:
    """Returns the request's record, its answer and its messages if it was an ordinary chat turn, or else None.

    An ordinary turn asks for one reply, can be tokenized by the proxy, and neither continues an assistant message nor
    asks for a summary.
    """
    if exchange is None or (job := exchange[0]).prompt is None or job.prompt.source is None or job.request.width != 1:
        return None
    messages = job.request.messages
    goes_on = messages and messages[-1]["role"] != "assistant" and not job.request.hints.is_summary
    return (*exchange, messages) if messages and goes_on else None


def _whole_reply(answer: Answered) -> Json | None:
    """Returns the reply's message if the reply ended by itself; None if the next request may continue the reply."""
    return answer.message if answer.ended_itself else None


def _settled_history(turn: _Turn, server: Server) -> list[Json]:
    """Returns a chat's messages and its latest reply, as the client will send them before any later user message.

    A reply that was cut off is left out, and so is one that calls a tool, since the tool's result has not come yet.
    """
    job, answer, messages = turn
    reply = _whole_reply(answer) if answer.tool_arguments is None else None
    return next_history(server.habits.echo(job.request), messages, reply)


def _aside(name: str, guess: Guess, job: Job) -> Forecast:
    return Forecast(Prompt(raw_fingerprint(name), guess), job.scope, job.party, job.conversation, aside=name)


def last_snapshots(exchange: Exchange | None, server: Server) -> Iterator[Forecast]:
    """Yields the prompts to preload after a start: the conversation saved last, and the shared prefix used last.

    Both come from stored cache files. A file that is not known to fit this server is never restored. Its tokens are
    prefilled instead.
    """
    own = server.catalog.in_namespace(server.caps.namespace) if exchange is None else None
    for kind in (Kind.CONVERSATION, Kind.SHARED) if own is not None else ():
        stored = [s for s in own or server.catalog.of_name(server.info.name) if s.kind is kind]
        if (snapshot := _last_used(stored)) is None:
            continue
        is_restored = own and not drafts.are_worse(server.costs.drafts) and not server.caps.shares_window_cells
        # A prefill must stop before the first picture, since no picture's data is stored.
        known = snapshot.tokens if is_restored else leading_text(snapshot.tokens)
        if known and not any(slot.cache.tokens[: len(known)] == known for slot in server.table.slots):
            size, tokens = len(known), known + pack([FILLER]) * CHECKPOINT_DISTANCE
            prompt = Prompt(raw_fingerprint(""), None, tokens, CutPoints(0, 0, 0, size, size, size))
            yield Forecast(prompt, scope_of(snapshot))


def is_expected_first(snapshot: Snapshot, server: Server) -> bool:
    """True if a cache file holds exactly the first prompt that the proxy would preload into a slot after a start."""
    first = next(last_snapshots(None, server), None)
    is_wanted = not server.caps.is_guarded and not drafts.are_worse(server.costs.drafts)
    return is_wanted and first is not None and (first.prompt.tokens or pack())[:-CHECKPOINT_DISTANCE] == snapshot.tokens


def _last_used(stored: list[Snapshot]) -> Snapshot | None:
    """Returns the longest of these cache files that begins with the tokens of the most recently used one, or None.

    The most recently used file may itself be short, since a shutdown saves a conversation's shortest file last.
    """
    latest = max(stored, key=lambda s: s.used_at, default=None)
    longer = (
        s for s in stored if latest and s.scope == latest.scope and s.tokens[: len(latest.tokens)] == latest.tokens
    )
    return max(longer, key=lambda s: len(s.tokens), default=None)


SOURCES: tuple[Source, ...] = (next_turn, steering, after_summary, other_mode, before_summary, last_snapshots)


def forecasts_after(exchange: Exchange | None, server: Server) -> list[Forecast]:
    forecasts: list[Forecast] = []
    for source in SOURCES:
        with contextlib.suppress(TypeError, LookupError, AttributeError):  # raised by messages of an unusual shape
            forecasts += source(exchange, server)
    return forecasts
