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
    """Forecasts the next turn: the history with the reply as its client will send it back, up to the next message."""
    if (turn := _ordinary(exchange)) is not None and (reply := _whole_reply(turn[1])) is not None:
        job, answer, messages = turn
        base = job.prompt
        assert base is not None
        history = next_messages(server.habits.echo(job.request, reply), messages, reply)
        guess = Guess(base.source, history, job.size_tokens + answer.reply_tokens - 1)
        yield Forecast(Prompt(base.fingerprint, guess), job.scope, job.party, job.conversation, base)


def steering(exchange: Exchange | None, server: Server) -> Iterator[Forecast]:
    """Forecasts the turn after a user has stopped a reply: what their client keeps of it, up to their next words."""
    if (turn := _ordinary(exchange)) is None or not (shape := turn[0].request.hints.stopped_reply):
        return
    job, answer, messages = turn
    if job.prompt is not None and answer.message is None and job.attempts[-1].verdict is Verdict.LEFT:
        history = after_a_stop(shape, next_history(server.habits.echo(job.request), messages), answer.begun)
        prompt = Prompt(job.prompt.fingerprint, Guess(job.prompt.source, history))
        yield Forecast(prompt, job.scope, job.party, job.conversation, job.prompt, follows_a_stop=True)


def after_summary(exchange: Exchange | None, server: Server) -> Iterator[Forecast]:
    """Forecasts the history that a client makes of a summary, once that summary has been written."""
    if exchange is None or not (request := exchange[0].request).hints.is_summary or not request.hints.compaction:
        return
    last = server.habits.summed_up_by(request)
    if last is not None and last.summaries and last.request.messages and last.request.source:
        history = next_history(server.habits.echo(last.request), last.request.messages, last.reply)
        messages = compaction.after_summary(request.hints.compaction, history, last.summaries)
        prompt = Prompt(raw_fingerprint(""), Guess(last.request.source, messages))
        yield Forecast(prompt, exchange[0].scope, request.party, last.conversation)


def before_summary(exchange: Exchange | None, server: Server) -> Iterator[Forecast]:
    """Forecasts the request for a summary as the history nears its client's limit, and the prompt's start after one."""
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
    """Forecasts the history under the other mode's system prompt and tools, for a user who switches modes."""
    if (turn := _ordinary(exchange)) is None or turn[1].tool_arguments is not None:
        return
    if (other := server.habits.other_mode(turn[0].request, server.now)) is not None and other.messages:
        history = _settled_history(turn, server)
        messages = [*other.messages[: system_count(other.messages)], *history[system_count(history) :], UNKNOWN]
        yield _aside("mode", Guess(other.source, messages), turn[0])


def _ordinary(exchange: Exchange | None) -> _Turn | None:
    """Returns the job, answer and messages of an ordinary turn, or None for any other exchange.

    An ordinary turn is a single chat that can be rendered, and whose history will go on.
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
    """Returns the history as it will stand before any later user message.

    A reply that calls a tool is left out until its result has come.
    """
    job, answer, messages = turn
    reply = _whole_reply(answer) if answer.tool_arguments is None else None
    return next_history(server.habits.echo(job.request), messages, reply)


def _aside(name: str, guess: Guess, job: Job) -> Forecast:
    return Forecast(Prompt(raw_fingerprint(name), guess), job.scope, job.party, job.conversation, aside=name)


def last_snapshots(exchange: Exchange | None, server: Server) -> Iterator[Forecast]:
    """Forecasts, after a start, the conversation that was saved last and the shared prefix that was used last.

    A snapshot that is not known to be this server's is never restored. Its tokens are prefilled instead.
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
    """True if this snapshot is exactly the first that work ahead would restore after a start."""
    first = next(last_snapshots(None, server), None)
    is_wanted = not server.caps.is_guarded and not drafts.are_worse(server.costs.drafts)
    return is_wanted and first is not None and (first.prompt.tokens or pack())[:-CHECKPOINT_DISTANCE] == snapshot.tokens


def _last_used(stored: list[Snapshot]) -> Snapshot | None:
    """Returns the longest snapshot that begins with the snapshot used last.

    The one used last may be short, since a shutdown saves a conversation's shortest file last.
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
