"""All upstreams: finds those that may serve a request, and takes the request to the one that the engine picks."""

import asyncio
import contextlib
from abc import abstractmethod
from collections.abc import Mapping

import aiohttp

from policies.commands import Finish
from policies.events import Candidate, Request, RequestAttached, RequestLeft, RequestOffered, UpstreamFailed
from policies.prompts.fingerprint import Json
from policies.views import Loss, LossKind, Verdict
from proxy.errors import Code, ProxyError
from proxy.headers import credentials_of, key_digest
from proxy.llama.client import ANSWER_S, Llama, Refused, ServerError, Unreachable
from proxy.llama.secret_path import SecretPath
from proxy.settings import Settings
from proxy.telemetry.trace import Trace
from proxy.upstream.driver import Driver
from proxy.upstream.requester import Client
from proxy.upstream.tokenizer import LocalTokenizer
from proxy.upstream.upstream import Health, Upstream

_RECHECK_KEY_S = 1.0


class RoutedClient(Client):
    def __init__(self, trace: Trace, model: str, query: Mapping[str, str]) -> None:
        self.trace, self.model, self.query = trace, model, query

    @abstractmethod
    async def upstreams(self) -> list[Upstream]:
        """Returns the servers that may take this request now."""

    @abstractmethod
    async def only_relay(self, upstream: Upstream) -> None:
        """Passes the request on unchanged, to a server whose slots the proxy cannot control."""


class Fleet:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        settings: Settings,
        driver: Driver,
        tokenizer: LocalTokenizer,
        secret: SecretPath,
    ) -> None:
        self.settings, self.driver = settings, driver
        servers = (Llama(session, url, patience_s=settings.stall_timeout, secret=secret) for url in settings.upstream)
        self.upstreams = [Upstream(index, llama, settings, driver, tokenizer) for index, llama in enumerate(servers)]

    async def run(self, request: Request, client: RoutedClient, upstreams: list[Upstream]) -> Verdict | None:
        """Serves a request on the server that the scheduling engine picks among `upstreams`, and returns how it ended.

        Returns None if the proxy cannot control that server's slots, and so only passed the request through. Raises
        ProxyError if the server is lost or the queue is full.
        """
        trace = client.trace
        try:
            while True:
                connections = ((each.index, each.connections.get(each.model_id(client.model))) for each in upstreams)
                candidates = tuple(Candidate(index, found.id if found else None) for index, found in connections)
                upstream = self.upstreams[
                    self.driver.route(RequestOffered(trace.id, request, candidates), trace, client)
                ]
                if (finish := await self._run_on(upstream, client)) is None:
                    return None
                if finish.loss is not None and finish.loss.kind is LossKind.DOWN:
                    upstream.doubt()
                if finish.verdict is not Verdict.REROUTED:
                    break
                upstreams = await client.upstreams()
        finally:
            self.driver.tell(RequestLeft(trace.id))
        if finish.loss is not None:
            raise ProxyError(Code(finish.loss.kind), finish.loss.message)
        if finish.verdict is Verdict.QUEUE_FULL:
            limit = self.settings.max_queue
            raise ProxyError(Code.QUEUE_FULL, f"{limit} requests are waiting for a slot already (--max-queue)")
        return finish.verdict

    async def _run_on(self, upstream: Upstream, client: RoutedClient) -> Finish | None:
        trace = client.trace
        trace.upstream = upstream.url
        try:
            async with upstream.keeping_loaded(client.model, client.query):
                if (connection := await upstream.connection(client.model, client.query)) is None:
                    await client.only_relay(upstream)
                    return None
                client.connection, trace.model = connection, connection.llama.model
                trace.model_name = connection.model_name
                trace.can_keep_thoughts = connection.props.chat_template_caps.get("supports_preserve_reasoning") is True
                return await self.driver.finish_of(RequestAttached(trace.id, connection.id))
        except Unreachable as error:
            loss = Loss(LossKind.DOWN, f"lost llama-server ({error})")
            return await self.driver.finish_of(UpstreamFailed(trace.id, loss))

    async def serving(self, model: str, credentials: Mapping[str, str]) -> list[Upstream]:
        """Returns the servers that are ready, have the model and accept the API key, or raises why there are none."""
        for upstream in self.upstreams:
            await upstream.check_if_doubted()
        if all(
            upstream.refusal(model) or (upstream.is_router and not upstream.find_model(model))
            for upstream in self.upstreams
        ):
            await asyncio.gather(*(upstream.refresh() for upstream in self.upstreams))
        accepted, errors = [], []
        for upstream in self.upstreams:
            if (error := await self._refusal(upstream, model, credentials)) is None:
                accepted.append(upstream)
            else:
                errors.append((upstream, error))
        owners = self._owners(model)
        if found := [upstream for upstream in accepted if upstream in owners]:
            return found
        raise next(error for upstream, error in errors if upstream in owners)

    def owner_of(self, request_headers: Mapping[str, str]) -> str:
        """Returns a hash of the request's API key, or "" if no upstream needs a key."""
        needs_key = any(upstream.needs_key for upstream in self.upstreams)
        return key_digest(credentials_of(request_headers)) if needs_key else ""

    async def resume_streams(self, model: str, credentials: Mapping[str, str]) -> bool:
        """Tells whether all servers that could take this request keep a stream going when its client leaves."""
        return all([await upstream.resumes_streams() for upstream in await self.serving(model, credentials)])

    def model_key(self, upstream: Upstream, model: str) -> str:
        """Returns a hash that tells a request's model from other models, or "" where the model's name changes nothing.

        The name matters to a router, which is a llama-server with several models, and where it rules out some of the
        servers. Any other server ignores the name that a request gives.
        """
        if upstream.is_router or len(self._owners(model)) < len(self.upstreams):
            return str(hash(upstream.model_id(model) or model))
        return ""

    def any_for(self, model: str) -> Upstream:
        owners = self._owners(model)
        return next((upstream for upstream in owners if upstream.health is Health.READY), owners[0])

    async def models(self, credentials: Mapping[str, str]) -> Json:
        ready = [upstream for upstream in self.upstreams if upstream.health is Health.READY]
        asked = (upstream.llama.using(credentials).get_when_awake("/v1/models") for upstream in ready)
        answers = await asyncio.gather(*asked, return_exceptions=True)
        lists = [answer for answer in answers if isinstance(answer, dict)]
        if not lists:
            refused = next((answer for answer in answers if isinstance(answer, Refused)), None)
            raise refused or ProxyError(Code.UPSTREAM_DOWN, "no upstream can be reached")
        union: Json = {"object": "list"}
        for field, name in (("data", "id"), ("models", "name")):
            union[field] = list({each[name]: each for answer in lists for each in answer.get(field, ())}.values())
        return union

    async def may_see_status(self, credentials: Mapping[str, str]) -> bool:
        """Tells whether an API key may see the proxy's status: a server accepts the key, or no server needs one.

        The check never waits long. Where a server cannot answer, only a key that it accepted earlier counts.
        """
        guarded = [upstream.access for upstream in self.upstreams if upstream.may_need_key]
        for access in guarded:
            if access.is_needed:
                with contextlib.suppress(ServerError, TimeoutError):
                    patience_s = _RECHECK_KEY_S if access.was_accepted(credentials) else ANSWER_S / 2
                    await asyncio.wait_for(access.check(credentials), patience_s)
            if access.was_accepted(credentials):
                return True
        return not guarded

    async def offer_key(self, credentials: Mapping[str, str]) -> None:
        """Tries a client's API key on each server that needs a key and for which the proxy has none yet.

        The proxy keeps an accepted key for its own requests, so that the status can show those servers' slots too.
        """
        for upstream in self.upstreams:
            if credentials and not upstream.access.is_usable:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._refusal(upstream, "", credentials), ANSWER_S / 2)

    async def refusal_of(self, credentials: Mapping[str, str]) -> Refused | None:
        """Returns a server's 401 reply if every server refuses this API key, or else None.

        A server that is slow or not ready gives None too, and the key is then judged when the request is served.
        """
        if any(
            not each.is_ready or not each.needs_key or each.access.was_accepted(credentials) for each in self.upstreams
        ):
            return None
        checks = (asyncio.wait_for(each.access.check(credentials), _RECHECK_KEY_S) for each in self.upstreams)
        answers = await asyncio.gather(*checks, return_exceptions=True)
        refusals = [answer for answer in answers if isinstance(answer, Refused) and answer.status == 401]
        return refusals[0] if len(refusals) == len(answers) else None

    def _owners(self, model: str) -> list[Upstream]:
        """Returns the servers to which a request for this model may go, which are normally those that list the model.

        A name that none lists can go to any single-model server, since such a server ignores the name. If all servers
        are routers, which hold several models, all are returned.
        """
        listed = [upstream for upstream in self.upstreams if upstream.find_model(model)]
        return listed or [upstream for upstream in self.upstreams if not upstream.is_router] or self.upstreams

    @staticmethod
    async def _refusal(upstream: Upstream, model: str, credentials: Mapping[str, str]) -> Exception | None:
        if upstream.health is not Health.READY:
            return upstream.refusal(model)
        was_usable = upstream.access.is_usable
        try:
            await upstream.access.check(credentials)
        except Refused as refusal:
            if upstream.props is not None or refusal.status in (401, 503):
                return refusal  # otherwise the request is only relayed, and the server judges its key
        except Unreachable as unreachable:
            upstream.doubt()
            return ProxyError(Code.UPSTREAM_DOWN, f"cannot reach llama-server ({unreachable})")
        if not was_usable or (upstream.needs_key and upstream.props is None):
            await upstream.refresh(again=True)
        return upstream.refusal(model)
