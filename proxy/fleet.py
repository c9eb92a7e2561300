"""All upstreams: which of them may serve a request, and which one does."""

import asyncio
import contextlib
from collections.abc import Mapping

import aiohttp

from policies.balancing import expected_wait_seconds
from policies.prompts import Json
from policies.turns import Turn
from proxy.connection import Shared
from proxy.errors import Code, ProxyError
from proxy.headers import credentials_of, key_digest
from proxy.llama import ANSWER_S, Refused, ServerError, Unreachable
from proxy.upstream import Health, Upstream

_LOAD_MODEL_S = 30.0  # a guess, so that a router that has the model loaded goes first


class Fleet:
    def __init__(self, session: aiohttp.ClientSession, shared: Shared) -> None:
        self.shared, self.settings = shared, shared.settings
        self.upstreams = [Upstream(index, url, session, shared) for index, url in enumerate(shared.settings.upstream)]

    async def serving(self, model: str, credentials: Mapping[str, str]) -> list[Upstream]:
        """Those that are ready, have the model and take the key. If there is none, raises why."""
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

    def choose(self, upstreams: list[Upstream], model: str, turn: Turn) -> Upstream:
        """A conversation stays with its server."""
        conversation, prompt = turn.conversation, turn.prompt
        if conversation is None or prompt is None:
            return min(upstreams, key=lambda upstream: len(upstream.arrivals))

        def wait_s(upstream: Upstream) -> float:
            arriving = [other.prompt.outline for other in upstream.arrivals if other.prompt is not None]
            if (station := upstream.stations.get(upstream.station_key(model))) is None:
                return _LOAD_MODEL_S + len(arriving)
            return expected_wait_seconds(prompt.outline, station.state, arriving)

        chosen = next((upstream for upstream in upstreams if upstream.index == conversation.home), None)
        chosen = chosen or (upstreams[0] if len(upstreams) == 1 else min(upstreams, key=wait_s))
        conversation.home = chosen.index
        return chosen

    def owner_of(self, request_headers: Mapping[str, str]) -> str:
        """Stands for the request's key, where keys count."""
        needs_key = any(upstream.needs_key for upstream in self.upstreams)
        return key_digest(credentials_of(request_headers)) if needs_key else ""

    async def resume_streams(self, model: str, credentials: Mapping[str, str]) -> bool:
        """Whether the servers that could take this request keep a stream going when its client leaves."""
        return all([await upstream.resumes_streams() for upstream in await self.serving(model, credentials)])

    def model_key(self, upstream: Upstream, model: str) -> str:
        """A single server ignores the name that a request gives."""
        if upstream.is_router or len(self._owners(model)) < len(self.upstreams):
            return str(hash(upstream.station_key(model) or model))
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
        """Never waits long. Where a server cannot say, only a key that it accepted earlier counts."""
        guarded = [upstream.access for upstream in self.upstreams if upstream.may_need_key]
        for access in guarded:
            if access.is_needed:
                with contextlib.suppress(ServerError, TimeoutError):
                    await asyncio.wait_for(access.check(credentials), ANSWER_S)
            if access.was_accepted(credentials):
                return True
        return not guarded

    def _owners(self, model: str) -> list[Upstream]:
        """A name that no upstream lists can go to any that serves one model whatever it is asked for."""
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
