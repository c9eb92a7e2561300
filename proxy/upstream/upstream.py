"""One upstream URL: whether it can serve, which keys it takes, and a connection for each model that it has loaded."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from enum import StrEnum
from functools import partial

from yarl import URL

from policies.calls import HEALTH_PROMPT
from policies.events import ServerConnected, ServerLost
from policies.views import Feature, Loss, LossKind
from proxy import clock
from proxy.errors import Code, ProxyError
from proxy.llama.client import Llama, Malformed, Refused, ServerError, Silent, Unreachable, typed
from proxy.llama.replies import Model, Models, ModelStatus, Props
from proxy.settings import Settings
from proxy.telemetry.logs import log, warn_once
from proxy.upstream.access import DENIED, Access
from proxy.upstream.connection import Connection
from proxy.upstream.driver import Driver
from proxy.upstream.inspection import inspect_model
from proxy.upstream.model_gate import ModelGate
from proxy.upstream.tokenizer import LocalTokenizer

_POLL_S = 1.0
_FOREIGN_POLL_S = 10.0  # other kinds of server log each call
_PASSING_STATUSES = (408, 429, 502, 504)  # from a gateway, and no sign of what the server is


class Health(StrEnum):
    READY = "ready"
    DOWN = "down"
    LOADING = "loading"


class Upstream:
    def __init__(self, index: int, llama: Llama, settings: Settings, driver: Driver, tokenizer: LocalTokenizer) -> None:
        self.index, self.url = index, llama.url
        self._settings, self._driver, self._tokenizer = settings, driver, tokenizer
        self.access = Access(llama, settings.upstream_api_key)
        self.health, self.problem = Health.DOWN, "not reached yet"
        self.props: Props | None = None  # None for a server that is not llama-server, or that wants a key
        self.is_silent = False  # the server takes connections, and gives no answer
        self.only_relays: str | None = None  # why the proxy cannot steer the server
        self._is_foreign = False  # the server answers unlike llama-server, and has not changed or been down since
        self._read_at = 0.0
        self._models: list[Model] = []
        self._restart: Callable[[], None] | None = None  # set for a server that the proxy started
        self._faults: dict[str | None, str] = {}  # by model: why it must pass a health prompt before it serves again
        self._connections: dict[str | None, Connection] = {}
        self._connecting: dict[str | None, asyncio.Task[Connection | None]] = {}
        self._health_checks: dict[str | None, asyncio.Task[None]] = {}
        self._refreshing: asyncio.Task[None] | None = None
        self._gate = ModelGate()
        self._resumes_streams: bool | None = None
        self._is_doubted = True
        self._deaths = 0  # how often a server that the proxy started has ended
        self._is_settled: asyncio.Event | None = None
        self._was_connected = self._has_relayed_blindly = False

    @property
    def llama(self) -> Llama:
        return self.access.llama

    @property
    def needs_key(self) -> bool:
        return self.access.is_needed

    @property
    def may_need_key(self) -> bool:
        """True if the server needs an API key, or if requests are passed to it while that is still unknown.

        It stays unknown while the server has only ever answered `/props`, the test for a key, with a 5xx error.
        """
        return self.needs_key or (self._has_relayed_blindly and not self.access.is_known)

    @property
    def is_router(self) -> bool:
        return self.props is not None and self.props.role == "router"

    @property
    def is_ready(self) -> bool:
        return self.health is Health.READY and None not in self._faults

    @property
    def connections(self) -> dict[str | None, Connection]:
        return {model: connection for model, connection in self._connections.items() if not connection.is_closed}

    @property
    def loaded_models(self) -> list[str]:
        """The ids of the loaded or sleeping models of a router, which is a llama-server with several models."""
        return [model.id for model in self._models if model.router_status.value in ("loaded", "sleeping")]

    def is_asleep(self, model: str | None) -> bool:
        return self._status(model).value == "sleeping" if model else self.props is not None and self.props.is_sleeping

    def find_model(self, name: str) -> Model | None:
        return next((model for model in self._models if name in (model.id, *(model.aliases or ()))), None)

    def model_id(self, name: str) -> str | None:
        """Returns the id of the model with this name or alias on a router, which is a llama-server with several models.

        An unknown name is returned as it is. Returns None on any other server, since that ignores names.
        """
        return (self.find_model(name) or Model(name)).id if self.is_router else None

    def refusal(self, model: str) -> ProxyError | None:
        """Returns the error that says why the server cannot serve this model now, or None if it can."""
        if self.health is Health.DOWN:
            return ProxyError(Code.UPSTREAM_DOWN, f"cannot reach llama-server ({self.problem})")
        if self.health is Health.LOADING:
            return ProxyError(Code.UPSTREAM_LOADING, f"llama-server at {self.url} is loading its model")
        if fault := self._faults.get(self.model_id(model)):
            return ProxyError(Code.UPSTREAM_FAULTY, f"llama-server at {self.url} is out of service: {fault}")
        return None

    @contextlib.asynccontextmanager
    async def keeping_loaded(self, model: str, query: Mapping[str, str]) -> AsyncIterator[None]:
        """Keeps a model from being unloaded by the proxy's other requests for the length of an `async with` block.

        It first waits until the router, which is a llama-server with several models, has room for the model. It does
        nothing on a server that has no limit on loaded models.
        """
        limit = self.props.max_instances if self.props and self.find_model(model) else 0
        if limit <= 0 or (key := self.model_id(model)) is None:
            yield
            return
        assert self.props is not None
        loads = query["autoload"] in ("true", "1") if query.get("autoload") else self.props.models_autoload
        async with self._gate.using(key, limit, waits=loads):
            if loads and key not in self.connections:
                # The router unloads the idle model whose last POST is oldest. One between two calls looks idle too.
                for other in self._gate.in_use & self.connections.keys():
                    with contextlib.suppress(ServerError):
                        await replace(self.llama, model=other).tokenize("")
            yield

    async def resumes_streams(self) -> bool:
        if self._resumes_streams is None:
            try:
                self._resumes_streams = isinstance(await self.llama.post("/v1/streams/lookup", {}), list)
            except Refused as refusal:
                self._resumes_streams = False if refusal.status == 404 else None
            except Unreachable:
                self.doubt()
        return bool(self._resumes_streams)

    def manage(self, restart: Callable[[], None], is_settled: asyncio.Event) -> None:
        self._restart, self._is_settled, self.health = restart, is_settled, Health.LOADING

    def note_death(self, why: str) -> None:
        """Marks a server whose process has ended as down at once, since the next health check may be a second away."""
        self._deaths += 1
        self._was_connected, self.problem = False, why
        self._set_health(Health.DOWN)

    def doubt(self) -> None:
        self._is_doubted = True

    async def check_if_doubted(self) -> None:
        if self._is_doubted:
            await self.refresh()

    async def refresh(self, *, again: bool = False) -> None:
        """Asks the server for its health, properties and models, and stores them.

        Concurrent callers share one query. With `again`, a query that began before this call does not count.
        """
        if again and self._refreshing is not None:
            await asyncio.shield(self._refreshing)
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._refresh())
        await asyncio.shield(self._refreshing)

    async def watch(self) -> None:
        """Polls the server's state until cancelled, by routes that neither wake a sleeping model nor load one."""
        while True:
            if self._is_settled is not None and not self._is_settled.is_set():
                await self._is_settled.wait()
            else:
                await asyncio.sleep(_POLL_S if self.health is Health.READY else _POLL_S / 4)
            is_left_alone = self._is_foreign and self.is_ready and not self._is_doubted
            if not is_left_alone or clock.now() - self._read_at >= _FOREIGN_POLL_S:
                await self.get_ready()

    async def get_ready(self) -> None:
        await self.refresh()
        if self.is_ready and self.props is not None and not self.is_router and not self.props.is_sleeping:
            with contextlib.suppress(ServerError, ProxyError):
                await self.connection("", {})
        self._was_connected = self.health is Health.READY

    @property
    def is_starting(self) -> bool:
        return not self._was_connected

    @property
    def is_testing_a_model(self) -> bool:
        return not all(connection.is_settled.is_set() for connection in self.connections.values())

    async def connection(self, model: str, query: Mapping[str, str]) -> Connection | None:
        """Returns the proxy's handle on a model of this server, which is set up first if need be.

        Returns None if the proxy cannot control the server's slots, and so can only pass requests through.
        """
        if Feature.ALL in self._settings.without:
            self.only_relays = "the proxy runs --without all"
            return None
        if self._settings.server is not None and self._settings.server.serves_predictions:
            self._only_relay("it runs under AIP_MODE=PREDICTION, whose route uses the slots where no proxy can steer")
            return None
        if self.props is None or self._is_foreign or (self.is_router and self.find_model(model) is None):
            return None
        key = self.model_id(model)
        if key not in self._connecting or self._connecting[key].done():
            if connection := self.connections.get(key):
                return connection
            self._connecting[key] = asyncio.create_task(self._connect(key, query.get("autoload")))
            self._connecting[key].add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._connecting[key])

    def close(self, loss: Loss) -> None:
        for connection in self.connections.values():
            self._driver.tell(ServerLost(connection.id, loss))
        for task in self._connecting.values() if loss.kind is LossKind.SHUTDOWN else ():
            task.cancel()

    def _put_out_of_service(self, model: str | None, why: str) -> None:
        self._faults[model] = why
        log.error("upstream out of service", upstream=self._connections[model].label, why=why)
        if self._restart is not None:
            self._restart()
        if model not in self._health_checks or self._health_checks[model].done():
            self._health_checks[model] = asyncio.create_task(self._await_health(model))

    async def _refresh(self) -> None:
        deaths, is_silent = self._deaths, False
        try:
            await self.llama.while_alive(self._read_state())
            health = Health.READY if deaths == self._deaths else Health.DOWN  # it may have died since it answered
        except Refused as refusal:
            health, self.problem = Health.LOADING, str(refusal)
        except Unreachable as error:
            health, self.problem, is_silent = Health.DOWN, str(error), isinstance(error, Silent)
        self._is_doubted, self.is_silent, self._read_at = False, is_silent, clock.now()
        if is_silent:
            self.health = health  # it may only be busy, so its running calls are left to the stall time-out
        else:
            self._set_health(health)

    def _set_health(self, health: Health) -> None:
        before, self.health = self.health, health
        if health is not before:
            log.info("upstream", upstream=self.url, health=health)
            if health is not Health.READY and (why := self.refusal("")):
                self.close(Loss(LossKind(why.code), str(why)))
                self.access.expire()
                self._resumes_streams, self._is_foreign = None, False

    async def _read_state(self) -> None:
        """Reads the server's properties and models, and closes the connections whose model is gone or has changed.

        Raises Refused while the server is loading.
        """
        if self._is_settled is not None and not self._is_settled.is_set():
            raise Refused(503, b"")
        is_foreign = False
        try:
            props = typed(await self.access.read_props(), Props)
        except Malformed:
            props = Props()
        except Refused as refusal:
            if refusal.status == 503:
                raise
            if refusal.status >= 500 and self.props is not None:  # from a gateway that has lost the server
                raise Unreachable(f"{self.url}: {refusal}") from None
            props = None
            self._has_relayed_blindly |= refusal.status >= 500
            if refusal.status not in DENIED:
                is_foreign = refusal.status < 500 and refusal.status not in _PASSING_STATUSES
                self._only_relay("it is not llama-server")
        if props is not None and props.total_slots is None and props.role is None:
            props, is_foreign = None, True
            self._only_relay("it is not llama-server")
        is_new = props is None or self.props is None or props.model_path != self.props.model_path
        if is_new or self.health is not Health.READY or (props is not None and props.role is not None):
            with contextlib.suppress(Refused):
                self._models = typed(await self.llama.get("/v1/models"), Models).data if self.access.is_usable else []
        self._is_foreign = is_foreign or (self._is_foreign and props is not None and props == self.props)
        self.props = props
        for model, connection in self.connections.items():
            if self._has_lost(model, connection) or await self._has_other_files(connection):
                why = f"the model at {connection.label} was unloaded or replaced"
                self._driver.tell(ServerLost(connection.id, Loss(LossKind.DOWN, why)))

    def _has_lost(self, model: str | None, connection: Connection) -> bool:
        if model is None and self.props is not None and not connection.is_described_by(self.props):
            return True
        if (view := self._driver.server(connection.id)) is None or view.is_in_use:
            return False  # this reading may be older than the request that woke the model; its polls will tell
        return bool(self.props and self.props.is_sleeping) if model is None else self._status(model).value != "loaded"

    async def _has_other_files(self, connection: Connection) -> bool:
        """Tells whether a file of the loaded model has changed on disk, but says False while the server is in use.

        On True the caller closes the connection to the model, and that would cut the replies that are running.
        """
        if await connection.provenance.still_holds():
            return False
        return (view := self._driver.server(connection.id)) is not None and not view.is_in_use

    def _status(self, model: str) -> ModelStatus:
        return (self.find_model(model) or Model(model)).router_status

    async def _connect(self, model: str | None, autoload: str | None) -> Connection | None:
        """Sets up and returns the proxy's handle on one of the server's models, or raises ProxyError on a time-out.

        Returns None if the proxy cannot control the server's slots, and so can only pass requests through. A server
        whose slots cannot be read is not asked for them again until it changes or has been down.
        """
        props = self.props
        try:
            async with asyncio.timeout(self._settings.stall_timeout):
                return await self._open_connection(model, autoload)
        except TimeoutError:
            raise ProxyError(Code.UPSTREAM_STALLED, f"llama-server at {self.url} does not answer") from None
        except Malformed:
            self._is_foreign = model is None and props == self.props
            self._only_relay("it does not describe its slots as llama-server does")
            return None
        except Refused as refusal:
            if model is None and refusal.status not in (401, 500, 503):
                self._is_foreign = refusal.status not in _PASSING_STATUSES and props == self.props
                self._only_relay(f"it does not report its slots ({refusal})")
                return None
            raise Unreachable(f"{self.url}: {refusal}") from None

    async def _open_connection(self, model: str | None, autoload: str | None) -> Connection | None:
        query = {} if model is None else {"model": model} | ({"autoload": autoload} if autoload else {})
        try:
            reply = await self.llama.get(str(URL("/props").with_query(query)))  # a router loads the model for this
        except Refused:
            if model is None:
                raise
            return None  # the client's own request gets the router's error
        if not (props := typed(reply, Props)).endpoint_slots:
            self._only_relay("it runs with --no-slots")
            return None
        on_fault = partial(self._put_out_of_service, model)
        connection = Connection(lambda: replace(self.llama, model=model), props, self._tokenizer, on_fault)
        readings, _ = await connection.read_slots()
        if not connection.context_tokens or props.total_slots != len(readings):
            raise Malformed(502, b"")
        if (previous := self._connections.get(model)) and any(reading.task_id is not None for reading in readings):
            await asyncio.sleep(previous.busy_until - clock.now())
            readings, _ = await connection.read_slots()
        words, is_fresh = self._status(model).args if model else (), all(each.task_id is None for each in readings)
        info = await inspect_model(
            connection, self.index, words, self._settings, self._driver.labels, is_fresh=is_fresh
        )
        self._connections[model], self.only_relays = connection, None
        self._was_connected = self.health is Health.READY  # requests can come now, and wait for the model's test
        await self._driver.connect(connection, ServerConnected(connection.id, info, readings))
        log.info("connected", upstream=connection.label, slots=len(readings), context=info.context_tokens)
        return connection

    async def _await_health(self, model: str | None) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                async with asyncio.timeout(self._settings.stall_timeout):
                    llama = replace(self.llama, model=model)
                    if await llama.logits_are_finite(HEALTH_PROMPT, None, {"cache_prompt": False}):
                        break
            except Refused as refusal:
                if model is not None and refusal.status == 400:
                    break  # the model was unloaded, and its bad state with it
            except (Unreachable, TimeoutError):
                pass
        del self._faults[model]
        log.info("upstream back in service", upstream=self.url)

    def _only_relay(self, why: str) -> None:
        self.only_relays = why
        off = "slots, coalescing, shared prefixes and snapshots"
        warn_once("only relaying", self.url, upstream=self.url, why=why, off=off)
