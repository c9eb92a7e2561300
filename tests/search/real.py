"""Plays a day on a real llama-server, alone and after `usher run`. The server's own log says what it prefilled.

Only tokens are compared, and with several clients at once only answers and errors are judged. Replies are forced, so a
wrong state shows in the model's own log-probabilities at the reply's start.
"""

import functools
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.contract.server_log import ServerLog
from tests.rig.front import Front
from tests.rig.models import model_path
from tests.rig.processes import Rig
from tests.rig.talk import eventually, together
from tests.search import bets
from tests.search.miniatures import miniature_of
from tests.search.scripts import Pause, Request, Together, requests_of
from tests.search.speech import Client, Heard
from tests.search.verdicts import Excuse, Outcome, Pair, Wait

BUILD = "b11434"
_SETTLING_S = 3  # a pause this long lasts while the proxy has something to do, and a shorter one not at all
_QUIET_S = 0.5
_LOGPROB_TOLERANCE = 0.05  # other batches move the tiny models by a tenth of this


def is_settling(item):
    """True if a script's item is a pause that lasts until the proxy has nothing more to do."""
    return isinstance(item, Pause) and item.seconds >= _SETTLING_S


@dataclass
class Played:
    heard: Heard
    idle: list  # the server's tasks between the client's previous request and this one
    own: list  # those from this request's start, the last of which answered it
    has_paused: bool
    seconds: float | None = None  # from a lone request's start to its reply's end


class Arm:
    """`after_request(request, body)` is called once the server's log shows a lone request's end."""

    def __init__(self, rig, miniature, *, is_proxied, is_at_once=False, after_request=lambda request, body: None):
        flags = miniature.flags(rig.folder, model_path(miniature.model))
        self.front = rig.run(Front(rig, miniature.model, flags, proxied=is_proxied, options=miniature.options))
        self.log, self.client, self.played = ServerLog(self.front.log), Client(), {}
        self._is_at_once, self._after_request = is_at_once, after_request
        self._tasks_seen, self._has_paused = 0, True
        self._wait_until_ready()

    def play(self, script):
        for item in script:
            if isinstance(item, Request):
                self._ask(item)
            elif isinstance(item, Pause):
                if is_settling(item) and not self._is_at_once:
                    self.front.pause(_QUIET_S)
                    self._has_paused = True
            elif isinstance(item, Together):
                together(*(functools.partial(self.play, lane) for lane in item.scripts))
            else:
                self._restart(item.how)

    def _ask(self, request):
        if self._is_at_once:
            self.played[request] = Played(self.client.ask(self.front, request), [], [], True)
            return
        tasks = self.log.update().tasks
        start, body = len(tasks), self.client.body(request)
        began = time.perf_counter()
        heard, end = self.client.ask(self.front, request), start
        seconds = time.perf_counter() - began

        def answered():
            self.log.update()
            return next((at + 1 for at in range(start, len(tasks)) if tasks[at].is_chat and tasks[at].is_over), None)

        if not heard.error:
            end = eventually(answered)
        idle, own = tasks[self._tasks_seen : start], tasks[start:end]
        self.played[request] = Played(heard, idle, own, self._has_paused, seconds)
        self._tasks_seen, self._has_paused = end, False
        self._after_request(request, body)

    def _restart(self, how):
        front = self.front
        servers = psutil.Process(front.process.pid).children()
        if how == "restart":
            front.stop(timeout_s=60)
        elif how == "kill" or not front.proxied:
            front.kill()
        for server in servers if how != "restart" else ():
            _kill(server)
        if how == "crash" and front.proxied:
            eventually(lambda: front.get("/usher/ready").status_code != 200)
        else:
            front.start(timeout_s=90)
        self._wait_until_ready()

    def _wait_until_ready(self):
        if self.front.proxied:
            eventually(lambda: self.front.get("/usher/ready").status_code == 200, timeout_s=90)
            self.front.pause(_QUIET_S)
        self._has_paused = True


def _kill(process):
    try:
        process.kill()
    except psutil.NoSuchProcess:  # the server ends with the proxy
        return


def play(day, is_verbose=False):
    miniature, arms, spans, failure = miniature_of(day), [], {}, None
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(BUILD, Path(folder))

        def note_span(request, body):
            spans[request] = _last_user_start(arms[0].front, body)

        try:
            arms.append(Arm(rig, miniature, is_proxied=False, is_at_once=day.is_at_once, after_request=note_span))
            arms[0].play(miniature.script)
            arms[0].front.stop(timeout_s=0.1)
            try:
                arms.append(Arm(rig, miniature, is_proxied=True, is_at_once=day.is_at_once))
                arms[1].play(miniature.script)
            except Exception:
                failure = traceback.format_exc()
        finally:
            for arm in arms:
                arm.front.stop(timeout_s=30)
            rig.close()
        log = arms[-1].front.log.read_text(errors="replace")
        if "Traceback" in log:
            failure = log[log.index("Traceback") :][:2000] + "\nthe proxy logged a traceback"
    direct, proxied = arms[0].played, arms[1].played if len(arms) > 1 else {}
    requests = [request for request in requests_of(miniature.script) if request in proxied]
    excuses = {} if day.is_at_once else _excuses(requests, direct, proxied, spans, miniature.setup.batch)
    pairs = [_pair(each, direct[each], proxied[each], excuses.get(each, ()), is_verbose) for each in requests]
    return Outcome(day, pairs, failure)


def _last_user_start(server, body):
    """The position of the prompt's last user message, in the server's tokens."""
    prompt = server.post("/apply-template", body).json()["prompt"]
    message = next(each for each in reversed(body["messages"]) if each["role"] == "user")
    start = prompt[: prompt.rindex(f"<|im_start|>user\n{message['content']}")]
    return len(server.post("/tokenize", {"content": start, "add_special": True}).json()["tokens"])


def _excuses(requests, direct, proxied, user_starts, batch):
    """The lost bets of `bets`, as far as the log shows them.

    The log has no tokens, so an idle task counts as a bet on every reply that it may have overwritten. Without a pause,
    a request's first task may be an idle call that had already left the proxy.
    """
    found, open_replies, overwritten = {}, [], []
    for request in requests:
        played, alone = proxied[request], direct[request]
        in_flight = [] if played.has_paused else played.own[:-1][:1]
        for task in played.idle + in_flight:
            overwritten += [(each, task.reused or 0) for each in open_replies if task.prompt_tokens > user_starts[each]]
        stakes = [
            _size(direct[earlier]) - user_starts[earlier]
            for earlier, kept in overwritten
            if alone.heard.timings.get("cache_n", 0) > kept and bets.goes_back_into(earlier, request)
        ]
        found[request] = [Excuse("went back", max(stakes), 0)] if stakes else []
        found[request] += [Excuse("in flight", min(batch, task.prefilled), 0) for task in in_flight]
        overwritten = [bet for bet in overwritten if not bets.goes_back_into(bet[0], request)]  # it is paid for once
        open_replies = [each for each in open_replies if not bets.has_reply(request, each)]
        open_replies += [request] * request.ends_itself
    return found


def _size(played):
    return sum(played.heard.timings.get(name, 0) for name in ("cache_n", "prompt_n", "predicted_n"))


def _pair(request, direct, proxied, excuses, is_verbose):
    error = proxied.heard.error or _difference(direct.heard.logprobs, proxied.heard.logprobs)
    background = tuple(f"idle: {_describe(task)}" for task in proxied.idle if is_verbose)
    size = _size(direct) - direct.heard.timings.get("predicted_n", 0)
    return Pair(request.label, size, _wait(direct, direct.heard.error), _wait(proxied, error), excuses, background)


def _wait(played, error):
    tokens = sum(task.prefilled for task in played.own) if played.own else played.heard.timings.get("prompt_n", 0)
    return Wait(tokens, None, error, tuple(map(_describe, played.own)))


def _describe(task):
    return f"slot {task.slot}: {task.prefilled} from {task.reused}"


def _difference(direct, proxied):
    common = direct.keys() & proxied.keys()
    if direct and (not common or max(abs(direct[each] - proxied[each]) for each in common) > _LOGPROB_TOLERANCE):
        return "a wrong answer"
    return None
