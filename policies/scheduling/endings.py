"""What follows an attempt's verdict: another attempt, another server, or the end of the job."""

from dataclasses import dataclass

from cachetools import LRUCache

from policies.cache.slot_cache import Prompt
from policies.calls import Answered
from policies.commands import ClearRun, Command, Finish, Tally
from policies.conversations.registry import Conversation, Conversations
from policies.planning.forecasting import forecasts_after
from policies.prompts.tokens import common_prefix
from policies.scheduling import accounting
from policies.scheduling.describing import describe_job, open_miss
from policies.state.jobs import Attempt, Goal, Job, Phase
from policies.state.server import Server
from policies.views import Activity, Feature, Loss, LossKind, Role, Saved, Source, Verdict

_MIN_TASK_CHARS = 16
_KEPT_PROMPTS = 16
# How often a request is tried again after each verdict, and the cause in the metrics.
_RETRIES = {
    Verdict.FALSE_ALARM: (1, "false_alarm"),
    Verdict.NON_FINITE: (1, "non_finite"),
    Verdict.OVERFLOW: (2, "pool_overflow"),
}


@dataclass(frozen=True, slots=True)
class Limits:
    upstreams: int = 1
    max_queue: int = 512
    max_conversations: int = 4096
    stall_timeout_s: float = 600
    snapshot_bytes: int = 20 * 2**30
    write_bytes: int = 100 * 2**30  # the most that saves may write in a day
    without: tuple[Feature, ...] = ()


class Endings:
    def __init__(self, limits: Limits, jobs: dict[int, Job], conversations: Conversations, out: list[Command]) -> None:
        self.limits, self._jobs, self._conversations, self._out = limits, jobs, conversations, out
        # Each conversation's last prompt, to tell where its next prompt parts from it.
        self.last_prompts = LRUCache[Conversation, Prompt](_KEPT_PROMPTS)
        self.saved = dict.fromkeys(Source, Saved())

    def note_reply(self, attempt: Attempt, server: Server) -> None:
        """After a reply, updates its conversation, predicts the next prompt, and records the time gained or lost.

        This happens at once, since the next request can come before a poll of `/slots` has found this request's slot.
        """
        job, answer = attempt.job, attempt.answer
        job.show(None, server.now)
        if answer is None or job.conversation is None or job.prompt is None:
            return
        if answer.prompt_tokens is not None:
            job.counted_tokens = answer.prompt_tokens
            # The server renders the prompt differently, so the proxy's tokens are of no use.
            if job.tokens is not None and len(job.tokens) != answer.prompt_tokens:
                job.prompt.source = job.prompt.tokens = job.prompt.cut_points = None
        job.counted_tokens = job.counted_tokens or None
        job.conversation.prompt_tokens, job.conversation.sent = job.size_tokens, job.prompt.fingerprint
        job.conversation.was_shifted = job.size_tokens + answer.reply_tokens > server.info.context_tokens
        server.has_queued |= answer.reply_tokens > 0 and not job.bill.came_alone and server.has_company(job)
        if job.request.hints.is_summary:
            _note_summary(job, answer, server)
        elif job.conversation.role is not Role.SIDE and not job.is_minor:
            _forecast(attempt, answer, server)
        self.last_prompts[job.conversation] = job.prompt
        for source, more in accounting.account(attempt, answer, server).items():
            self.saved[source] = Saved(
                self.saved[source].tokens + more.tokens, self.saved[source].seconds + more.seconds
            )

    def conclude(self, job: Job, verdict: Verdict, loss: Loss | None, server: Server | None, now: float = 0.0) -> None:
        now = server.now if server else now
        answer = job.attempts[-1].answer if job.attempts else None
        may_retry = job.goal is Goal.SERVE and not (answer is not None and answer.reached_client)
        if job.conversation is not None and verdict is Verdict.NON_FINITE and job.goal is Goal.SERVE:
            job.conversation.gave_nan = True
        if server is not None and may_retry and self._is_tried_again(job, verdict):
            job.enter(Phase.QUEUED)
            job.show(Activity.QUEUE, now)
            job.awaited.clear()
            server.queue.insert(0, job)
            return
        if server is not None:
            server.dismiss(job)
        if verdict is Verdict.LOST and may_retry and loss is not None and self._is_rerouted(job, loss):
            job.enter(Phase.ROUTING)
            job.show(Activity.QUEUE, now)
            self._out += (
                Tally("retries", ("upstream_lost",)),
                Finish(job.id, Verdict.REROUTED, describe_job(job, None), loss),
            )
            return
        self._finish(job, verdict, loss, server, now)

    def _is_tried_again(self, job: Job, verdict: Verdict) -> bool:
        limit, cause = _RETRIES.get(verdict, (0, ""))
        if is_tried := job.ended(verdict) <= limit and bool(cause):
            self._out.append(Tally("retries", (cause,)))
        return is_tried or verdict is Verdict.DISPLACED

    def _is_rerouted(self, job: Job, loss: Loss) -> bool:
        if job.upstream is not None:
            job.failed_upstreams.append(job.upstream)
        is_final = loss.kind is LossKind.SHUTDOWN or (loss.kind is LossKind.STALLED and job.candidates == 1)
        return not is_final and len(job.failed_upstreams) <= self.limits.upstreams + 1

    def _finish(self, job: Job, verdict: Verdict, loss: Loss | None, server: Server | None, now: float) -> None:
        job.show(None, now)
        view = describe_job(job, server, is_answered=verdict is Verdict.DONE)
        job.enter(Phase.DONE)
        del self._jobs[job.id]
        if job.subject is not None:
            if job.subject.ticket is not None and verdict not in (Verdict.NON_FINITE, Verdict.LEFT):
                self._out.append(ClearRun(job.subject.ticket, job.run))
            return
        self._out.append(Finish(job.id, verdict, view, loss if verdict is Verdict.LOST else None))
        conversation = job.conversation
        if conversation is None or job.goal is not Goal.SERVE:
            return
        conversation.is_running, conversation.seen_at = False, now
        is_unpaid = view.first_token_at is None
        conversation.open_miss = (open_miss(job, view, server) or conversation.open_miss) if is_unpaid else None
        if verdict is Verdict.DONE and (answer := job.attempts[-1].answer) is not None:
            conversation.turns += 1
            conversation.gave_nan, conversation.server = False, job.server
            conversation.awaits_tool_result = answer.tool_arguments is not None
            tasks = (text for text in answer.tool_arguments or () if len(text) >= _MIN_TASK_CHARS)
            self._conversations.note_tool_arguments(conversation, tasks)


def _forecast(attempt: Attempt, answer: Answered, server: Server) -> None:
    """After a reply, updates the predictions of the conversation's next prompt, which are prefilled in idle time.

    It counts how much of the last prediction this request used, learns how the client pauses and sends replies back,
    and adds new predictions.
    """
    job, forecasts = attempt.job, server.forecasts
    assert job.conversation is not None
    prefilled = sum(entry.prefilled_tokens for entry in job.entries_here())
    reused = job.size_tokens - prefilled if answer.reused_tokens is not None else attempt.position
    if (forecast := forecasts.of(job.conversation)) and forecast.prompt.tokens is not None and job.tokens is not None:
        reused = min(reused, common_prefix(forecast.prompt.tokens, job.tokens))
    job.bill.ahead_tokens = forecasts.settle(job.conversation, reused)
    for result, tokens in zip(("used", "wasted"), job.bill.ahead_tokens, strict=True):
        server.tally("ahead_tokens", result, amount=tokens)
    server.habits.observe_pause(job.conversation, job.arrived_at)
    job.bill.has_switched = server.habits.observe(job.conversation, job.request, answer.message, server.now)
    if job.bill.has_switched:
        server.catalog.set_aside(job.conversation.id)
    forecasts.add(forecasts_after((job, answer), server))


def _note_summary(job: Job, answer: Answered, server: Server) -> None:
    """After a reply that sums up a conversation for compaction, replaces the predictions of its next prompt.

    The old predictions are dropped, since the old history will not go on. An incomplete summary is ignored.
    """
    if answer.message is None or not answer.ended_itself:
        return
    server.habits.observe_summary(job.request, answer.message)
    for forecast in (forecasts := forecasts_after((job, answer), server)):
        if forecast.conversation is not None:
            server.forecasts.drop(forecast.conversation)
            forecast.conversation.is_summed_up, forecast.conversation.seen_at = True, server.now
    server.forecasts.add(forecasts)
