"""The proxy's routes, and the one place where an error becomes a reply."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from datetime import date
from importlib.resources import files

import orjson
from aiohttp import web
from aiohttp.typedefs import Middleware
from prometheus_client import generate_latest
from yarl import URL

from proxy import headers
from proxy.errors import ClientGone, Code, ProxyError
from proxy.http import bodies, dialects, merging, slot_routes, status, stream_routes, waits
from proxy.http.dialects.base import Dialect
from proxy.http.downstream import Downstream
from proxy.http.exchange import Exchange
from proxy.http.incoming import Incoming
from proxy.http.passthrough import pass_through
from proxy.http.resumable import Recording, Recordings
from proxy.http.server_headers import fleet_headers
from proxy.http.server_metrics import ServerMetrics
from proxy.http.waits import Period
from proxy.llama import sse
from proxy.llama.client import Refused, Unreachable
from proxy.storage.history import History
from proxy.telemetry import metrics
from proxy.telemetry.logs import warn_once
from proxy.telemetry.trace import Trace
from proxy.upstream.fleet import Fleet

_PAGE_FILES = {
    "": ("index.html", "text/html"),
    "page.js": ("page.js", "text/javascript"),
    "page.css": ("page.css", "text/css"),
}
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
_UNAUTHORIZED = {"error": {"message": "Invalid API Key", "type": "authentication_error", "code": 401}}
_NOT_FOUND = {"error": {"message": "File Not Found", "type": "not_found_error", "code": 404}}
_LOADING = {"error": {"message": "Loading model", "type": "unavailable_error", "code": 503}}
_LOOK_S = 0.1
_LOOPBACK = ("127.0.0.1", "::1", "::ffff:127.0.0.1", "localhost")
# Only a path of this form is shown on the page, since any other may hold a client's token.
_USUAL_PATH = re.compile(r"(/(v1|api|openai|anthropic|chat|completions?|responses|messages|infill)?)+")


class App:
    def __init__(self, fleet: Fleet, history: History) -> None:
        self.fleet, self._settings, self._history = fleet, fleet.settings, history
        self._front, self._server_metrics = fleet.settings.front, ServerMetrics(fleet.upstreams)
        self._recordings = Recordings()
        self.budget = bodies.Budget(fleet.settings.max_buffered, self._recordings.forget_oldest)
        self.is_draining = False
        self.in_progress: set[asyncio.Task[object]] = set()

    def web_application(self, *middlewares: Middleware) -> web.Application:
        application = web.Application(middlewares=middlewares)
        for prefix in dict.fromkeys((self._front.prefix, "")):
            application.add_routes(
                [
                    web.get(f"{prefix}/usher/health", self._health),
                    web.get(f"{prefix}/usher/ready", self._ready),
                    web.get(f"{prefix}/usher/status", self._status),
                    web.get(f"{prefix}/usher", self._to_page),
                    web.get(prefix + r"/usher/{file:(page\.js|page\.css)?}", self._page),
                ]
            )
        application.add_routes(
            [web.get(f"{self._front.prefix}/metrics", self._metrics), web.route("*", r"/{path:[\s\S]*}", self._proxy)]
        )
        return application

    async def _metrics(self, request: web.Request) -> web.Response:
        credentials = headers.credentials_of(request.headers)
        servers, kept, refusal = await self._server_metrics.read(request.headers, request.query.get("model"))
        if self._front.is_drop_in and refusal is not None:
            return web.Response(status=refusal.status, body=refusal.body, content_type="application/json")
        if not (servers or await self.fleet.may_see_status(credentials)):
            return _json(_UNAUTHORIZED, 401)
        status.update_gauges(self.fleet, self.budget)
        shown = (kept if self._front.is_drop_in else {}) | {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest() + servers.encode(), headers=shown)

    async def _health(self, _: web.Request) -> web.Response:
        return _json({"status": "ok"})

    @property
    def _is_ready(self) -> bool:
        return not self.is_draining and any(each.is_ready and not each.is_starting for each in self.fleet.upstreams)

    async def wait_until_tested(self) -> None:
        """Waits until a server is ready, and the proxy's short test of each newly loaded model has ended."""
        while not self._is_ready or any(each.is_testing_a_model for each in self.fleet.upstreams):
            await asyncio.sleep(_LOOK_S)

    async def _ready(self, request: web.Request) -> web.Response:
        upstreams = self.fleet.upstreams
        if "tested" in request.query and any(each.is_testing_a_model for each in upstreams):
            return _json({"status": "not ready", "why": "testing the model"}, 503)
        if self._is_ready:
            return _json({"status": "ready"})
        why = "draining" if self.is_draining else str(upstreams[0].refusal("") or "connecting")
        return _json({"status": "not ready", "why": why}, 503)

    async def _status(self, request: web.Request) -> web.Response:
        credentials, query = headers.credentials_of(request.headers), request.query
        # A page whose name has been made to resolve to this machine still sends its own name as the host.
        host = re.sub(r":\d+$", "", request.host).strip("[]")
        is_local = host in _LOOPBACK and (not request.remote or request.remote in _LOOPBACK)
        if not await self.fleet.may_see_status(credentials):
            return _json(_UNAUTHORIZED | status.key_checks(self.fleet, shows_addresses=is_local), 401)
        await self.fleet.offer_key(credentials)
        try:
            period, conversation = Period(query.get("period", Period.WEEK)), int(query.get("conversation", 0))
        except ValueError:
            why = f"period is one of {', '.join(Period)}, and conversation is a number"
            return _json({"error": {"message": why, "type": "invalid_request_error", "code": 400}}, 400)
        totals = await self._history.totals(*period.days(today := date.today()))
        lasting = {
            "ledger": waits.ledger(totals, period, today, is_persistent=self._history.is_persistent),
            "wait": waits.remaining_wait(totals),
            "history": await self._history.requests_of(conversation) if 0 < conversation < 2**63 else [],
        }
        shown = status.status(self.fleet, headers.key_digest(credentials), shows_folder=is_local)
        return _json(shown | lasting | {"draining": self.is_draining})

    async def _to_page(self, _: web.Request) -> web.Response:
        return web.Response(status=308, headers={"Location": "usher/"})

    async def _page(self, request: web.Request) -> web.Response:
        name, kind = _PAGE_FILES[request.match_info["file"]]
        body = files("proxy.http").joinpath("static", name).read_bytes()
        return web.Response(
            body=body, content_type=kind, charset="utf-8", headers={"Content-Security-Policy": _PAGE_POLICY}
        )

    async def _proxy(self, request: web.Request) -> web.StreamResponse:
        request = slot_routes.in_plain_spelling(request, self._front.prefix)
        if (prefix := self._front.prefix) and request.method != "OPTIONS":  # the server answers OPTIONS on any path
            if not request.rel_url.raw_path.startswith(f"{prefix}/"):
                return await self._not_found(request)
            request = request.clone(rel_url=URL(request.rel_url.raw_path_qs.removeprefix(prefix), encoded=True))
        if self._front.is_drop_in and request.path in ("/health", "/v1/health") and not self._is_ready:
            return _json(_LOADING, 503)
        dialect = dialects.BY_PATH.get(request.path) if request.method == "POST" else None
        if dialect is None or not request.headers.get(headers.RESUME_HEADER):
            downstream = Downstream(request, self._settings.client_timeout)
            await self._answer(request, dialect, downstream)
            return downstream.response
        recording = Recording(request, self._settings.client_timeout, self.budget)
        task = asyncio.create_task(self._answer(request, dialect, recording))
        try:
            await asyncio.wait([task])
        finally:
            if not recording.is_resumable:
                task.cancel()
            if not task.done():
                recording.leave()
        if not task.cancelled():
            task.result()
        else:  # the stream was stopped, which the server shows as a stream that simply ends
            await recording.open(200, {"Content-Type": "text/event-stream"})
        return recording.response

    async def _not_found(self, request: web.Request) -> web.Response:
        """Answers a path outside the API prefix as the server would: with 404, or with 401 for a wrong key."""
        is_open = request.path in ("/", "/health", "/v1/health")
        if is_open or await self.fleet.may_see_status(headers.credentials_of(request.headers)):
            return _json(_NOT_FOUND, 404)
        return _json(_UNAUTHORIZED, 401)

    async def _answer(self, request: web.Request, dialect: Dialect | None, downstream: Downstream) -> None:
        trace = self.fleet.driver.journal.start(dialect.name) if dialect else Trace("other")
        task = asyncio.current_task()
        assert task is not None
        self.in_progress.add(task)
        try:
            await self._answer_errors(
                request, downstream, trace, lambda: self._serve(request, dialect, downstream, trace)
            )
        except ClientGone:
            downstream.cut()
        finally:
            self.in_progress.discard(task)
            if dialect is None and downstream.response.status == 404 and request.method == "POST":
                self._note_wrong_url(request)
            if dialect is not None:
                self.fleet.driver.journal.finish(trace, trace.result or "client_left")
                trace.report()
                self._history.add(trace, status.lasting_record(trace))

    def _note_wrong_url(self, request: web.Request) -> None:
        """Reports a client's wrong base URL on the status page and in the log, after the client has got a 404.

        Only a path that ends like a text generation route is reported. Such a client would otherwise leave no trace.
        """
        if not request.path.endswith(tuple(dialects.BY_PATH)):
            return
        trace, is_doubled = self.fleet.driver.journal.start("other"), request.path.startswith("/v1/v1/")
        cure = "Take /v1 off the client's base URL" if is_doubled else "Check the client's base URL"
        route = request.path[:80] if _USUAL_PATH.fullmatch(request.path) else "at the client's URL"
        trace.status, trace.error = 404, f"There is no route {route}. {cure}: `usher connect` prints it."
        self.fleet.driver.journal.finish(trace, "upstream_error")
        warn_once("no such route", "", path=request.path[:80], why=cure)

    async def _serve(self, request: web.Request, dialect: Dialect | None, downstream: Downstream, trace: Trace) -> None:
        if self.is_draining and not request.path.startswith("/v1/stream"):
            raise ProxyError(Code.SHUTTING_DOWN, "the proxy is shutting down")
        if request.body_exists and (refusal := await self.fleet.refusal_of(headers.credentials_of(request.headers))):
            # Like the server, the proxy reads no body for a wrong key, since that would take the room of others.
            sent = headers.for_client(refusal.headers)
            sent.update(await fleet_headers(self.fleet, request))
            raise Refused(401, refusal.body, sent)
        with self.budget.share() as share:
            body = await bodies.read_body(request, self._settings, share)
            if dialect is None:
                if await stream_routes.serve(request, body, self.fleet, self._recordings, downstream):
                    return await downstream.end()
                return await pass_through(request, body, share, self.fleet, downstream)
            try:
                fields = await bodies.parse_object(body, self._settings, share)
            except ProxyError:
                if not await self.fleet.may_see_status(headers.credentials_of(request.headers)):
                    raise Refused(401, orjson.dumps(_UNAUTHORIZED), {"Content-Type": "application/json"}) from None
                raise
            incoming = Incoming(request, dialect, body, fields, share, downstream)
            trace.is_streamed = incoming.is_stream
            if isinstance(downstream, Recording):
                await self._record(incoming, downstream)
            if bodies.is_large(body):
                await asyncio.to_thread(incoming.read_prompt)
            else:
                incoming.read_prompt()
            incoming = await merging.as_the_template_takes_it(incoming, self.fleet, trace)
            return await Exchange(incoming, self.fleet, trace).run()

    async def _record(self, incoming: Incoming, recording: Recording) -> None:
        """Starts to record a streamed reply under the name that the client gave, so that the client can resume it.

        The recording is dropped if the servers themselves cannot resume streams. As on llama-server, any request under
        a stream's name first ends the earlier stream of that name.
        """
        sent = incoming.request.headers
        owner, name = self.fleet.owner_of(sent), sent[headers.RESUME_HEADER]
        self._recordings.stop(owner, name)
        if incoming.is_stream:
            self._recordings.add(owner, name, recording)  # at once, since the page may be reloaded while a server wakes
            if not await self.fleet.resume_streams(incoming.model, headers.credentials_of(sent)):
                self._recordings.forget(owner, name)

    async def _answer_errors(
        self, request: web.Request, downstream: Downstream, trace: Trace, serve: Callable[[], Awaitable[None]]
    ) -> None:
        dialect = dialects.for_errors(request.path)
        try:
            return await serve()
        except Refused as refusal:
            trace.status, trace.result, trace.error = refusal.status, "upstream_error", refusal.message
            if not downstream.is_open:
                return await downstream.send(refusal.status, refusal.headers, refusal.body)
            body = sse.json_object(refusal.body)
            if not isinstance(body.get("error"), dict):  # a gateway's own page, for example
                body = {"error": {"code": refusal.status, "message": str(refusal), "type": "server_error"}}
            is_cut = False
        except (ProxyError, Unreachable) as failure:
            error = (
                failure
                if isinstance(failure, ProxyError)
                else ProxyError(Code.UPSTREAM_DOWN, f"cannot reach llama-server ({failure})")
            )
            failure.__traceback__ = failure.__context__ = None  # a cycle through this frame would keep the body
            metrics.errors.labels(error.code).inc()
            trace.status, trace.result, trace.error = error.status, error.code, str(error)
            body = dialect.error_body(error)
            if not downstream.is_open:
                return await downstream.send_json(error.status, error.headers, body)
            is_cut = error.code is not Code.NON_FINITE_LOGITS
        if downstream.is_between_events:
            await downstream.write(dialect.error_event(body))
        if is_cut:
            return downstream.cut()
        return await downstream.end()


def _json(body: object, code: int = 200) -> web.Response:
    return web.Response(
        body=orjson.dumps(body), status=code, content_type="application/json", headers={"Cache-Control": "no-store"}
    )
