"""The waiting that the proxy has spared, against the same server alone and net of its own costs."""

from policies.cache.alone import Turn
from policies.cache.costs import MIN_GAIN_TOKENS
from policies.calls import Answered, Prefill
from policies.conversations.registry import ChangeKind
from policies.planning.stops import MANY_MESSAGES
from policies.prompts.tokens import pack
from policies.state.jobs import Attempt, Job
from policies.state.server import Server
from policies.views import Activity, Reason, Saved, Source


def begin(job: Job, server: Server) -> None:
    """When it is queued. It would have gone to the server at once."""
    conversation = job.conversation
    if conversation is None or job.alone is not None:
        return
    conversation.edits += not job.extends
    tokens = job.tokens or server.known_tokens_of(conversation) or pack()
    if job.cut_points is not None:
        conversation.last_user_at = job.cut_points.last_user
    elif job.change.may_drop_thoughts:
        conversation.last_user_at = conversation.prompt_tokens
    size = job.size_tokens
    job.alone = Turn(conversation.id, conversation.edits, tokens, size, size, conversation.last_user_at)
    job.came_alone = sum(other.conversation is not None for other in server.requests()) == 1
    server.alone.arrive(job.alone)


def account(attempt: Attempt, answer: Answered, server: Server) -> dict[Source, Saved]:
    job, costs, turn = attempt.job, server.costs, attempt.job.alone
    if turn is None or job.conversation is None or answer.prompt_tokens is None or answer.reused_tokens is None:
        return {}
    turn.size, turn.held = answer.prompt_tokens, answer.prompt_tokens + answer.reply_tokens
    ours = turn.size - sum(entry.prefilled_tokens for entry in job.entries_here())
    theirs, follows_reply = server.alone.reused(turn)
    ahead = job.ahead_tokens[0]
    if follows_reply and (attempt.reason is Reason.WARM or ours - ahead > theirs):
        # It would have found the same slot, whose reply only the server can compare.
        theirs = max(theirs * bool(ahead or attempt.has_prefilled), ours - ahead)
    gain = ours - theirs if abs(ours - theirs) > MIN_GAIN_TOKENS else 0
    ahead = max(0, min(ahead, gain))
    tokens = {Source.WORK_AHEAD: ahead, _source(job): max(0, gain - ahead), Source.OWN_COSTS: min(0, gain)}
    seconds = {source: costs.prefill_seconds(count) for source, count in tokens.items()}
    seconds[Source.OWN_COSTS] -= _own_seconds(attempt, server)
    seconds[Source.COALESCING] = _coalesced_seconds(attempt, turn.size - theirs, server)
    return {source: Saved(tokens.get(source, 0), seconds[source]) for source in seconds}


def _source(job: Job) -> Source:
    assert job.prompt is not None
    is_new = job.change.kind is ChangeKind.NEW
    if job.before.server_restarted or (is_new and job.prompt.fingerprint.has_history):
        return Source.RESTARTS
    return Source.SHARED_PREFIXES if is_new else Source.KEPT_SLOTS


def _own_seconds(attempt: Attempt, server: Server) -> float:
    """Its saves, restores and further calls, and a wait in the queue that no other request explains."""
    job = attempt.job
    own = (Activity.SAVE, Activity.RESTORE, *[Activity.QUEUE] * job.came_alone)
    spans = ((span.start, span.end or span.start) for span in job.spans if span.phase in own)
    # Before the connection it waited for the model to load or wake, as it would have anyway.
    seconds = sum(max(0.0, end - max(start, server.connected_at)) for start, end in spans)
    return seconds + server.costs.call_seconds * _own_prefills(attempt)


def _coalesced_seconds(attempt: Attempt, uncached: int, server: Server) -> float:
    """Alone, such a build gives each user message a batch, which takes at least as long as one token of a reply."""
    job, costs = attempt.job, server.costs
    assert job.prompt is not None
    messages = len(job.prompt.fingerprint.messages) * uncached // max(1, job.size_tokens)
    if not server.caps.splits_batches or messages < MANY_MESSAGES or not attempt.has_prefilled:
        return 0.0
    return max(0, messages // 2 - _own_prefills(attempt)) * max(costs.call_seconds, costs.step_seconds or 0)


def _own_prefills(attempt: Attempt) -> int:
    return sum(isinstance(entry.step.call, Prefill) and entry.step.call.is_for_client for entry in attempt.log)
