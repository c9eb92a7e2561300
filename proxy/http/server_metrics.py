"""llama-server's own metrics, for the proxy's `/metrics`. The server judges each scraper's key itself."""

import asyncio
import contextlib
import re
from collections.abc import Mapping

import orjson
from cachetools import LRUCache
from yarl import URL

from proxy.headers import credentials_of, key_digest
from proxy.llama.client import Refused, Unreachable
from proxy.upstream.access import DENIED
from proxy.upstream.upstream import Upstream

_PATIENCE_S = 2.0  # older builds answer only between two batches
_MAX_KEPT = 256
_KEPT_HEADERS = ("access-control-", "process-start-time-")
_LINE = re.compile(r"(?P<comment># \w+ )?(?P<name>llamacpp:\w+)(?:\{(?P<labels>.*)\})?(?P<rest> .*)")


class ServerMetrics:
    def __init__(self, upstreams: list[Upstream]) -> None:
        self._upstreams = upstreams
        self._last: LRUCache[tuple[int, str | None, str], str] = LRUCache(_MAX_KEPT)  # by upstream, model and key

    async def read(self, asked: Mapping[str, str], model: str | None) -> tuple[str, dict[str, str], Refused | None]:
        """Fetches and merges the servers' metrics, for a scraper whose request has the headers `asked`.

        Returns the text, the headers to pass on, and a server's refusal of the key or the model, if there is one.
        """
        kept: dict[str, str] = {}
        sources: list[tuple[Upstream, str | None, dict[str, str]]] = []
        for upstream in self._upstreams:
            labels = {"upstream": upstream.url} if len(self._upstreams) > 1 else {}
            if not upstream.is_router or model:
                sources.append((upstream, upstream.model_id(model or ""), labels))
            else:
                sources += [(upstream, name, labels | {"model": name}) for name in upstream.loaded_models]
        answers = await asyncio.gather(*(self._ask(upstream, name, asked, kept) for upstream, name, _ in sources))
        families: dict[str, dict[str, None]] = {}
        for (_, _, labels), text in zip(sources, answers, strict=True):
            own = [f"{name}={orjson.dumps(value).decode()}" for name, value in labels.items()]
            for line in filter(None, map(_LINE.fullmatch, text.splitlines() if isinstance(text, str) else ())):
                pairs = ",".join(filter(None, (*own, line["labels"])))
                shown = line[0] if line["comment"] or not pairs else f"{line['name']}{{{pairs}}}{line['rest']}"
                families.setdefault(line["name"], {})[f"{shown}\n"] = None
        refusal = next((answer for answer in answers if isinstance(answer, Refused)), None)
        return "".join(line for lines in families.values() for line in lines), kept, refusal

    async def _ask(
        self, upstream: Upstream, model: str | None, asked: Mapping[str, str], kept: dict[str, str]
    ) -> str | Refused:
        """Fetches one server's `/metrics` text with the scraper's API key, or returns its refusal of the key or model.

        For a server that sleeps or is slow, the text that this key last got is returned. Any other failure gives an
        empty text. The reply's headers that must reach the scraper are added to `kept`.
        """
        credentials = credentials_of(asked)
        key = upstream.index, model, key_digest(credentials)
        credentials |= {"Origin": asked["Origin"]} if "Origin" in asked else {}
        if not upstream.is_asleep(model):
            target = str(URL("/metrics").with_query({"model": model, "autoload": "false"} if model else {}))
            with contextlib.suppress(TimeoutError):
                try:
                    async with (
                        asyncio.timeout(_PATIENCE_S),
                        upstream.llama.open("GET", target, credentials, None) as reply,
                    ):
                        body = await reply.read()
                except Unreachable:
                    return ""
                self._last.pop(key, None)
                if reply.status != 200:
                    is_unknown = model is not None and upstream.find_model(model) is None
                    return Refused(reply.status, body, reply.headers) if is_unknown or reply.status in DENIED else ""
                kept.update((k, v) for k, v in reply.headers.items() if k.lower().startswith(_KEPT_HEADERS))
                self._last[key] = body.decode(errors="replace")
        return self._last.get(key, "")
