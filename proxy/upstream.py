"""One upstream URL: whether it can serve, which keys it takes, and a station for each model that it has loaded."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from enum import StrEnum

import aiohttp
from yarl import URL

from policies.prompts import Json
from policies.server_settings import ServerSettings
from policies.slots import LATE_START_S, SlotTable
from policies.state import ServerState
from policies.turns import Turn
from proxy import clock
from proxy.access import DENIED, Access
from proxy.chores import probe_at_start, run_chore
from proxy.connection import Connection, Shared
from proxy.errors import Code, ProxyError
from proxy.llama import Llama, Refused, ServerError, Silent, Unreachable
from proxy.logs import log, warn_once
from proxy.model_gate import ModelGate
from proxy.recovery import passes_canary
from proxy.station import Station

_POLL_S = 1.0


class Health(StrEnum):
    READY = "ready"
    DOWN = "down"
    LOADING = "loading"


class Upstream:
    def __init__(self, index: int, url: str, session: aiohttp.ClientSession, shared: Shared) -> None:
        self.index, self.url, self._shared = index, url, shared
        self.access = Access(
            Llama(session, url, patience_s=shared.settings.stall_timeout), shared.settings.upstream_api_key
        )
        self.health, self.problem = Health.DOWN, "not reached yet"
        self.props: Json | None = None  # None for a server that is not llama-server, or that wants a key
        self.models: list[Json] = []
        self._restart: Callable[[], None] | None = None  # set for a server that the proxy started
        self.faults: dict[str | None, str] = {}  # by model: why it must pass a canary before it serves again
        self.arrivals: dict[Turn, None] = {}
        self._stations: dict[str | None, Station] = {}
        self._connecting: dict[str | None, asyncio.Task[Station | None]] = {}
        self._canaries: dict[str | None, asyncio.Task[None]] = {}
        self._refreshing: asyncio.Task[None] | None = None
        self._gate = ModelGate()
        self._resumes_streams: bool | None = None
        self._is_doubted = True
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
        """Also if requests are relayed to it, though it has only ever answered the test for a key with an error."""
        return self.needs_key or (self._has_relayed_blindly and not self.access.is_known)

    @property
    def is_router(self) -> bool:
        return self.props is not None and self.props.get("role") == "router"

    @property
    def is_ready(self) -> bool:
        return self.health is Health.READY and None not in self.faults

    @property
    def stations(self) -> dict[str | None, Station]:
        return {model: station for model, station in self._stations.items() if station.closed is None}

    def find_model(self, name: str) -> Json | None:
        return next((model for model in self.models if name in (model.get("id"), *(model.get("aliases") or ()))), None)

    def station_key(self, name: str) -> str | None:
        return str((self.find_model(name) or {"id": name})["id"]) if self.is_router else None

    def refusal(self, model: str) -> ProxyError | None:
        """Why it cannot serve now."""
        if self.health is Health.DOWN:
            return ProxyError(Code.UPSTREAM_DOWN, f"cannot reach llama-server ({self.problem})")
        if self.health is Health.LOADING:
            return ProxyError(Code.UPSTREAM_LOADING, f"llama-server at {self.url} is loading its model")
        if fault := self.faults.get(self.station_key(model)):
            return ProxyError(Code.UPSTREAM_FAULTY, f"llama-server at {self.url} is out of service: {fault}")
        return None

    @contextlib.asynccontextmanager
    async def arriving(self, turn: Turn, model: str, query: Mapping[str, str]) -> AsyncIterator[None]:
        """Until it has a slot, a request counts towards this server's load through `arrivals`."""
        self.arrivals[turn] = None
        try:
            async with self.keeping_loaded(model, query):
                yield
        finally:
            self.arrived(turn)

    @contextlib.asynccontextmanager
    async def keeping_loaded(self, model: str, query: Mapping[str, str]) -> AsyncIterator[None]:
        """Waits until a router has room for the model. Nothing that the proxy sends unloads it inside the block."""
        limit = self.props.get("max_instances") if self.props and self.find_model(model) else None
        if not isinstance(limit, int) or limit <= 0 or (key := self.station_key(model)) is None:
            yield
            return
        assert self.props is not None
        loads = query["autoload"] in ("true", "1") if query.get("autoload") else self.props.get("models_autoload", True)
        async with self._gate.using(key, limit, waits=loads):
            if loads and key not in self.stations:
                # The router unloads the idle model whose last POST is oldest. One between two calls looks idle too.
                for other in self._gate.in_use & self.stations.keys():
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

    def arrived(self, turn: Turn) -> None:
        self.arrivals.pop(turn, None)

    def manage(self, restart: Callable[[], None], is_settled: asyncio.Event) -> None:
        self._restart, self._is_settled = restart, is_settled

    def doubt(self) -> None:
        self._is_doubted = True

    async def check_if_doubted(self) -> None:
        if self._is_doubted:
            await self.refresh()

    async def refresh(self, *, again: bool = False) -> None:
        """`again` does not settle for one that began earlier."""
        if again and self._refreshing is not None:
            await asyncio.shield(self._refreshing)
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._refresh())
        await asyncio.shield(self._refreshing)

    async def watch(self) -> None:
        """Asks only routes that neither wake a sleeping model nor load one."""
        while True:
            await asyncio.sleep(_POLL_S if self.health is Health.READY else _POLL_S / 4)
            await self.get_ready()

    async def get_ready(self) -> None:
        await self.refresh()
        if self.is_ready and self.props is not None and not self.is_router and not self.props.get("is_sleeping"):
            with contextlib.suppress(ServerError, ProxyError):
                await self.station("", {})
        self._was_connected = self.health is Health.READY

    @property
    def is_starting(self) -> bool:
        return not self._was_connected

    async def station(self, model: str, query: Mapping[str, str]) -> Station | None:
        """None where the proxy can only relay."""
        if self.props is None or (self.is_router and self.find_model(model) is None):
            return None
        key = self.station_key(model)
        if key not in self._connecting or self._connecting[key].done():
            if station := self.stations.get(key):
                return station
            self._connecting[key] = asyncio.create_task(self._connect(key, query.get("autoload")))
            self._connecting[key].add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._connecting[key])

    def distrust(self, station: Station, why: str) -> None:
        model = station.connection.llama.model
        self.faults[model] = why
        log.error("upstream out of service", upstream=station.connection.label, why=why)
        station.close(Code.UPSTREAM_FAULTY, f"llama-server at {self.url} is out of service: {why}")
        if self._restart is not None:
            self._restart()
        if model not in self._canaries or self._canaries[model].done():
            self._canaries[model] = asyncio.create_task(self._await_canary(model))

    def close(self, code: Code, message: str) -> None:
        for station in self._stations.values():
            station.close(code, message)
        for task in self._connecting.values() if code is Code.SHUTTING_DOWN else ():
            task.cancel()

    async def _refresh(self) -> None:
        before = self.health
        try:
            await self.llama.while_alive(self._read_state())
            self.health = Health.READY
        except Refused as refusal:
            self.health, self.problem = Health.LOADING, str(refusal)
        except Unreachable as error:
            self.health, self.problem = Health.DOWN, str(error)
            if isinstance(error, Silent):
                before = Health.DOWN  # it may only be busy, so what runs there is left to the stall watch
        self._is_doubted = False
        if self.health is not before:
            log.info("upstream", upstream=self.url, health=self.health)
            if self.health is not Health.READY and (why := self.refusal("")):
                self.close(why.code, str(why))
                self.access.expire()
                self._resumes_streams = None

    async def _read_state(self) -> None:
        """Raises Refused while it loads."""
        if self._is_settled is not None and not self._is_settled.is_set():
            raise Refused(503, b"")
        try:
            props = await self.access.read_props()
        except Refused as refusal:
            if refusal.status == 503:
                raise
            if refusal.status >= 500 and self.props is not None:  # from a gateway that has lost the server
                raise Unreachable(f"{self.url}: {refusal}") from None
            props = None
            self._has_relayed_blindly |= refusal.status >= 500
            if refusal.status not in DENIED:
                self._only_relay("it is not llama-server")
        if props is not None and not (isinstance(props, dict) and ("total_slots" in props or "role" in props)):
            props = None
            self._only_relay("it is not llama-server")
        is_new = props is None or self.props is None or props.get("model_path") != self.props.get("model_path")
        if is_new or self.health is not Health.READY or (props is not None and "role" in props):
            with contextlib.suppress(Refused, KeyError, TypeError):
                self.models = list((await self.llama.get("/v1/models"))["data"]) if self.access.is_usable else []
        self.props = props
        for model, station in self.stations.items():
            if self._has_lost(model, station):
                station.close(Code.UPSTREAM_DOWN, f"the model at {station.connection.label} was unloaded or replaced")

    def _has_lost(self, model: str | None, station: Station) -> bool:
        if model is None and self.props is not None and not station.connection.is_described_by(self.props):
            return True
        if station.is_in_use:
            return False  # this reading may be older than the request that woke the model; its surveys will tell
        if model is None:
            return bool(self.props and self.props.get("is_sleeping"))
        return bool((self.find_model(model) or {}).get("status", {}).get("value") != "loaded")

    async def _connect(self, model: str | None, autoload: str | None) -> Station | None:
        try:
            async with asyncio.timeout(self._shared.settings.stall_timeout):
                return await self._open_station(model, autoload)
        except TimeoutError:
            raise ProxyError(Code.UPSTREAM_STALLED, f"llama-server at {self.url} does not answer") from None
        except Refused as refusal:
            if model is None and refusal.status not in (401, 500, 503):
                self._only_relay(f"it does not report its slots ({refusal})")
                return None
            raise Unreachable(f"{self.url}: {refusal}") from None
        except (KeyError, TypeError, AttributeError):
            self._only_relay("it does not describe its slots as llama-server does")
            return None

    async def _open_station(self, model: str | None, autoload: str | None) -> Station | None:
        def llama() -> Llama:
            return replace(self.llama, model=model)

        query = {} if model is None else {"model": model} | ({"autoload": autoload} if autoload else {})
        try:
            props = await self.llama.get(str(URL("/props").with_query(query)))  # a router loads the model for this
        except Refused:
            if model is None:
                raise
            return None  # the client's own request gets the router's error
        if props.get("endpoint_slots") is False:
            self._only_relay("it runs with --no-slots")
            return None
        connection = Connection(self._shared, self.index, llama, props, self._given_settings(model))
        readings, _ = await connection.read_slots()
        previous = self._stations.get(model)
        if previous is not None and any(reading.task_id is not None for reading in readings):
            await asyncio.sleep(previous.connection.closed_at + LATE_START_S - clock.now())
            readings, _ = await connection.read_slots()
        state = ServerState(SlotTable(readings), await connection.read_traits(), self._shared.store.catalog)
        state.was_used_before = any(reading.task_id is not None for reading in readings)
        station = self._stations[model] = Station(connection, state, run_chore, self.distrust)
        async with station.guard():
            await probe_at_start(station)
        log.info("connected", upstream=connection.label, slots=len(readings), context=state.traits.context_tokens)
        return station

    def _given_settings(self, model: str | None) -> ServerSettings | None:
        own = self._shared.settings.server
        if model is None:
            return own
        words = (self.find_model(model) or {}).get("status", {}).get("args")
        return ServerSettings.read(words, {}).under(own) if words else None

    async def _await_canary(self, model: str | None) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                async with asyncio.timeout(self._shared.settings.stall_timeout):
                    if await passes_canary(replace(self.llama, model=model)):
                        break
            except Refused as refusal:
                if model is not None and refusal.status == 400:
                    break  # unloaded, and the bad state with it
            except (Unreachable, TimeoutError):
                pass
        del self.faults[model]
        log.info("upstream back in service", upstream=self.url)

    def _only_relay(self, why: str) -> None:
        off = "slots, coalescing, shared prefixes and snapshots"
        warn_once("only relaying", self.url, upstream=self.url, why=why, off=off)
