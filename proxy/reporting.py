"""What the proxy tells about itself: a log line and metrics per request, gauges, and `/usher/status`."""

import itertools
from collections import Counter
from dataclasses import asdict
from importlib.metadata import version

from policies.conversations import Conversation, Conversations
from policies.placement import is_live
from policies.prompts import Json
from policies.slots import Slot
from policies.turns import Chore
from proxy import clock, metrics
from proxy.bodies import Budget
from proxy.fleet import Fleet
from proxy.logs import log
from proxy.station import Station
from proxy.trace import Trace
from proxy.upstream import Upstream

SLOT_STATES = ("empty", "warm", "spare", "busy", "saving", "unsure")
_SHOWN_CONVERSATIONS = 200
_VERSION = version("llama-usher")


def report(trace: Trace) -> None:
    assert trace.ended_at is not None
    log.info("request", **{name: value for name, value in trace.summary().items() if value is not None})
    is_own_error = trace.result not in ("answered", "relayed", "upstream_error", "client_left")
    metrics.requests.labels(trace.route, "proxy_error" if is_own_error else trace.result).inc()
    metrics.request_duration.labels(trace.route).observe(trace.ended_at - trace.started_at)
    if trace.spans:
        metrics.queue_wait.observe(trace.queue_seconds)
    if trace.first_token_at is not None:
        metrics.time_to_first_token.labels(trace.route).observe(trace.first_token_at - trace.started_at)
        if trace.reply_tokens > 1:
            per_token_s = (trace.ended_at - trace.first_token_at) / (trace.reply_tokens - 1)
            metrics.time_per_output_token.labels(trace.route).observe(per_token_s)
    if trace.prompt_tokens:
        metrics.tokens_reused.inc(trace.reused_tokens)
        metrics.prefill_time.observe(trace.prefill_seconds)
    if (miss := trace.miss) is not None:
        metrics.misses.labels(miss.cause).inc()
        metrics.miss_tokens.labels(miss.cause).inc(miss.tokens)
        metrics.miss_seconds.labels(miss.cause).inc(miss.seconds)


def update_gauges(fleet: Fleet, conversations: Conversations, budget: Budget) -> None:
    for upstream in fleet.upstreams:
        stations = upstream.stations.values()
        states = Counter(_slot_state(slot) for station in stations for slot in station.state.table.slots)
        for state in SLOT_STATES:
            metrics.slots.labels(upstream.url, state).set(states[state])
        metrics.queued.labels(upstream.url).set(sum(len(station.state.queue) for station in stations))
        metrics.upstream_up.labels(upstream.url).set(upstream.is_ready)
        metrics.stalled_for.labels(upstream.url).set(max((each.stalled_seconds for each in stations), default=0))
    metrics.conversations.set(len(conversations))
    metrics.snapshots.set(len(fleet.shared.store.catalog.all()))
    metrics.snapshot_bytes.set(fleet.shared.store.used_bytes)
    metrics.buffered_bytes.set(budget.used)


def status(fleet: Fleet, conversations: Conversations, viewer: str) -> Json:
    """`viewer` stands for the key that asks: prompt text is shown only to the key that sent it."""
    store, journal = fleet.shared.store, fleet.shared.journal
    traces = [*journal.finished, *itertools.islice(journal.running.values(), _SHOWN_CONVERSATIONS)]
    return {
        "version": _VERSION,
        "now": clock.now(),
        "upstreams": [_upstream(upstream) for upstream in fleet.upstreams],
        "snapshots": {
            "count": len(store.catalog.all()),
            "bytes": store.used_bytes,
            "limit_bytes": store.limit_bytes,
            "persistent": store.is_persistent,
        },
        "conversations": [
            _conversation(c) for c in itertools.islice(conversations.newest_first(), _SHOWN_CONVERSATIONS)
        ],
        "requests": [_trace(trace, viewer) for trace in traces if trace.route != "chore"],
        "chores": [_trace(trace, viewer) for trace in traces if trace.route == "chore" and trace.spans],
    }


def _upstream(upstream: Upstream) -> Json:
    refusal = upstream.refusal("")
    return {
        "url": upstream.url,
        "ready": upstream.is_ready,
        "problem": str(refusal) if refusal else None,
        "models": [_station(station) for station in upstream.stations.values()],
    }


def _station(station: Station) -> Json:
    traits, connection = station.state.traits, station.connection
    return {
        "model": connection.llama.model,
        "name": connection.llama.model or connection.props.get("model_alias"),
        "context_tokens": traits.context_tokens,
        "queued": len(station.state.queue),
        "tokenizer": "local" if connection.renderer.tokenizer.is_local else "server",
        "traits": {
            "snapshots": traits.uses_snapshots,
            "rewind": traits.rewind,
            "clears_idle_slots": traits.clears_idle_slots,
            "has_ram_cache": traits.has_ram_cache,
            "shares_pool": traits.shares_pool,
            "ubatch": traits.ubatch,
        },
        "advice": [asdict(advice) for advice in traits.advice()],
        "slots": [
            {
                "id": slot.id,
                "state": _slot_state(slot),
                "conversation": slot.content.conversation.id if slot.content.conversation else None,
                "tokens": slot.content.held_tokens,
            }
            for slot in station.state.table.slots
        ],
    }


def _slot_state(slot: Slot) -> str:
    if slot.holder is not None:
        return "saving" if isinstance(slot.holder, Chore) else "busy"
    if slot.unsure_from is not None:
        return "unsure"
    return "empty" if slot.content.is_empty else "warm" if is_live(slot.content) else "spare"


def _conversation(conversation: Conversation) -> Json:
    return {
        "id": conversation.id,
        "role": conversation.role,
        "parent": conversation.parent_id,
        "turns": conversation.turns,
        "prompt_tokens": conversation.prompt_tokens,
        "running": conversation.is_running,
        "seen_at": conversation.seen_at,
    }


def _trace(trace: Trace, viewer: str) -> Json:
    shown: Json = trace.summary() | {"started_at": trace.started_at, "spans": [asdict(span) for span in trace.spans]}
    if trace.divergence_text is not None and trace.owner in ("", viewer):
        shown["miss"]["text"] = trace.divergence_text
    return shown
