"""`usher status`: what the live page shows, in a terminal."""

import asyncio
import errno
import json
import math
import time
from collections.abc import Iterator
from typing import Any

import aiohttp
import click
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text
from rich.tree import Tree

from proxy.commands import options
from proxy.http.waits import Period
from proxy.llama import sse
from proxy.llama.client import Json, bearer

_TIMEOUT_S = 10
_COLOURS = ("blue", "yellow", "green", "magenta", "cyan", "red")


@click.command()
@options.proxy_url
@click.option(
    "--api-key", type=options.KEY, envvar="USHER_API_KEY", show_envvar=True, help="A key that the server takes."
)
@click.option("--last", type=click.IntRange(min=1), default=10, metavar="N", help="Requests and conversations to list.")
@click.option(
    "--period",
    type=click.Choice([str(period) for period in Period]),
    default=str(Period.WEEK),
    help="Of the time gained and lost. A week and a month end today.",
)
@click.option("--conversation", type=click.IntRange(min=1), metavar="N", help="List this conversation's requests.")
@click.option("--json", "as_json", is_flag=True, help="Print all of /usher/status.")
def status(url: str, api_key: str | None, last: int, period: str, conversation: int | None, as_json: bool) -> None:
    """Show what a running proxy has saved you, and its slots and requests."""
    query = {"period": period, "conversation": str(conversation or 0)}
    url = url.removesuffix("/usher/status").removesuffix("/usher")
    state = asyncio.run(_fetch(url, api_key, query))
    if as_json:
        click.echo(json.dumps(state, indent=2))  # unlike orjson, it escapes every control character
        return
    console = Console(markup=False, highlight=False, emoji=False)
    try:
        parts = list(_describe(_printable(state), url, last, conversation))
    except (KeyError, TypeError, AttributeError):
        raise click.ClickException(f"cannot read the status of {url}. Is it another version? Try --json.") from None
    for part in parts:
        console.print(part)


async def _fetch(url: str, api_key: str | None, query: dict[str, str]) -> Json:
    try:
        async with aiohttp.request(
            "GET",
            f"{url}/usher/status",
            params=query,
            headers=bearer(api_key),
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
        ) as reply:
            state = sse.json_object(await reply.read())
    except TimeoutError:
        raise click.ClickException(f"{url} did not answer within {_TIMEOUT_S} s.") from None
    except aiohttp.ClientError as error:
        why = "connection refused" if getattr(error, "errno", 0) == errno.ECONNREFUSED else _printable(str(error))
        raise click.ClickException(f"cannot reach {url} ({why}). Start the proxy, or give its --url.") from None
    if reply.status == 401 and api_key and state.get("unchecked"):
        raise click.ClickException(f"the server is {_printable(state['unchecked'])}, so it cannot check the key yet.")
    if reply.status == 401:
        why = "did not accept the key" if api_key else "needs the server's key. Give it with --api-key or USHER_API_KEY"
        away = (each for each in _printable(state.get("servers", [])) if each["unchecked"] and api_key)
        also = "".join(f" {each['name']} is {each['unchecked']}, and could not check it." for each in away)
        raise click.ClickException(f"{url} {why}.{also}")
    if reply.status != 200 or "upstreams" not in state:
        hint = "--url is the proxy's address, not llama-server's"
        raise click.ClickException(f"{url}/usher/status gave no status (HTTP {reply.status}). {hint}.")
    return state


def _printable(value: Any) -> Any:
    """Spells out control characters in every string, so that no prompt or model name can drive the terminal."""
    if isinstance(value, dict):
        return {name: _printable(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_printable(each) for each in value]
    if isinstance(value, str):
        return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in value)
    return value


def _describe(state: Json, url: str, last: int, conversation: int | None) -> Iterator[RenderableType]:
    requests = sorted(state["requests"], key=lambda request: (request["result"] is not None, -request["id"]))
    yield Text.assemble(("llama-usher ", "bold"), state["version"])
    if state["draining"]:
        yield Text("Stopping: it takes no new requests.", "yellow")
    yield from _ledger(state["ledger"])
    yield _summary(requests, state)
    for upstream in state["upstreams"]:
        why = upstream["problem"] or upstream["why_relaying"]
        health = (
            upstream["state"] + (f": {why}" if why else ""),
            "green" if upstream["state"] == "ready" else "yellow",
        )
        yield Text.assemble("\n", (upstream["name"], "bold"), "  ", health)
        if upstream["needs_key"]:
            yield Padding.indent("The proxy has no key for it yet. Give its own to --api-key to see its slots.", 2)
        for model in upstream["models"]:
            yield from (Padding.indent(part, 2) for part in _model(model))
    if state["conversations"]:
        yield ""
        yield _conversations(state["conversations"], last, state["now"])
    none = f"No requests yet in this run. `usher launch opencode --url {url}` starts an agent."
    if conversation:
        requests = [r for r in requests if r["conversation"] == conversation and not r["result"]] + state["history"]
        none = f"No request of #{conversation} is on record in this run."
    yield Text(f"\n{'Recent requests' if requests else none}", "bold")
    names = {upstream["url"]: upstream["name"] for upstream in state["upstreams"] if len(state["upstreams"]) > 1}
    for request in requests[:last]:
        yield _headline(request, names.get(request["upstream"]))
        yield from (Padding.indent(line, 10) for line in _details(request))


def _ledger(ledger: Json) -> Iterator[RenderableType]:
    net_s, when = ledger["net_s"], ledger["in_words"] + ("" if ledger["persistent"] else ", since the proxy started")
    if not ledger["features"]:
        yield Text(f"No gain or loss is on record {when}.", "bold")
        return
    outcome = (
        "No gain or loss to speak of"
        if abs(net_s) < 1
        else f"{_seconds(abs(net_s))} {'gained' if net_s > 0 else 'lost'}"
    )
    yield Text(f"{outcome} {when}, against the server alone (an estimate)", "bold red" if net_s <= -1 else "bold")
    table = Table("", *(Column(name, justify="right") for name in ("gained", "lost", "net")), box=None)
    lines: list[Json] = [*ledger["features"], ledger | {"title": "In all"}]
    for line in lines:
        table.add_row(line["title"], *(_seconds(line[name]) for name in ("gained_s", "lost_s", "net_s")))
    yield table
    yield ""


def _summary(requests: list[Json], state: Json) -> Table:
    snapshots = state["snapshots"]
    only_relays = all(upstream["why_relaying"] for upstream in state["upstreams"])
    reused = sum(request["reused_tokens"] for request in requests)
    prompted = sum(request["prompt_tokens"] for request in requests)
    misses = [miss for r in requests if (miss := r["miss"]) and miss["cause"] != "new-conversation"]
    lost_s, lost_tokens = (sum(miss[field] for miss in misses) for field in ("seconds", "tokens"))
    table = Table.grid(Column(style="dim"), Column(), padding=(0, 2))
    if (wait := state["wait"])["seconds"]:
        parts = (f"{name.replace('-', ' ')} {part / wait['seconds']:.0%}" for name, part in wait["parts"].items())
        table.add_row(
            "Still waited for", f"{_seconds(wait['seconds'])} {state['ledger']['in_words']}: {', '.join(parts)}"
        )
    if wait["is_worth_tuning"]:
        table.add_row(
            "", Text("No cache shortens replies and tool results. `usher tune` looks for faster flags.", "bold")
        )
    period = "the last request" if len(requests) == 1 else f"the last {len(requests)} requests"
    table.add_row(
        "Prompt reuse", f"{_share(reused, prompted)} in {period}, the server's own included" if requests else "-"
    )
    table.add_row("First token", _spread([r["first_token_s"] for r in requests if r["first_token_s"] is not None]))
    table.add_row("Queue wait", _spread([request["queue_s"] for request in requests if request["spans"]]))
    table.add_row("Prefill repeated", "not measured" if only_relays else f"{lost_tokens:,} tokens, {_seconds(lost_s)}")
    used = f"{format_size(snapshots['bytes'])} of {format_size(snapshots['limit_bytes'])}"
    where = f"in {snapshots['folder'] or 'its folder'}" if snapshots["persistent"] else "for this run only"
    is_in_use = snapshots["count"] or snapshots["persistent"]
    table.add_row("Snapshots", f"{snapshots['count']}, {used}, {where}" if is_in_use else "none")
    return table


def _model(model: Json) -> Iterator[RenderableType]:
    snapshots = (
        "on" if model["traits"]["snapshots"] else f"off ({model['traits']['why_no_snapshots'] or 'not tested yet'})"
    )
    facts = f"{model['context_tokens']:,} tokens of context, snapshots {snapshots}, {model['queued']} waiting"
    yield f"{model['name'] or 'llama-server'}: {facts}"
    table = Table.grid(Column(), Column(), Column(), Column(justify="right"), padding=(0, 2))
    for slot in model["slots"]:
        table.add_row(f"slot {slot['id']}", slot["state"], _name(slot["conversation"]), f"{slot['tokens']:,} tokens")
    yield table
    for line in model["ledger"]:
        if until := line["stepped_back_until"]:
            why = f"it gained {line['gained_s']:.1f} s and lost {line['lost_s']:.1f} s"
            when = time.strftime("%H:%M", time.localtime(until))
            yield Text(f"{line['move']} has stepped back for {line['client']} until {when}: {why}", "yellow")
    for advice in model["advice"]:
        yield Text.assemble("Try ", (advice["flags"], "bold yellow"), f": {advice['why']}")


def _conversations(newest_first: list[Json], last: int, now: float) -> Tree:
    """Returns a printable tree of the `last` latest conversations, each under the conversation that started it."""
    known = {conversation["id"]: conversation for conversation in newest_first}
    root, nodes = Tree(Text("Conversations", "bold"), guide_style="dim"), dict[int, Tree]()

    def node_of(each: Json) -> Tree:
        if each["id"] not in nodes:
            parent = node_of(known[each["parent"]]) if each["parent"] in known else root
            facts = f" {each['role']}"
            facts += f", turns {each['turns']}, {each['prompt_tokens']:,} tokens" if each["turns"] else ""
            facts += f", client {each['client'] or 'unknown'}, {_seconds(now - each['seen_at'])} ago"
            facts += f': "{each["first_words"]}"' if each["first_words"] else ""
            running = (" queued" if each["queued"] else " running" if each["running"] else "", "green")
            nodes[each["id"]] = parent.add(Text.assemble(_name(each["id"]), facts, running))
        return nodes[each["id"]]

    for conversation in newest_first[:last]:
        node_of(conversation)
    return root


def _headline(request: Json, server: str | None) -> Text:
    is_queued = request["spans"] and request["spans"][-1]["phase"] == "queue"
    result = request["result"] or ("queued" if is_queued else "running")
    facts = [request["role"] or request["route"], *["resumed"] * request["resumed"], *filter(None, [server])]
    if request["reason"]:
        facts.append(f"slot {'unknown' if request['slot'] is None else request['slot']} ({request['reason']})")
    if request["prompt_tokens"]:
        facts.append(f"reused {_share(request['reused_tokens'], request['prompt_tokens'])}")
    return Text.assemble(
        (time.strftime("%H:%M:%S  ", time.localtime(request["started_at"])), "dim"),
        _name(request["conversation"]),
        f" {', '.join(facts)}, ",
        (result, "green" if result in ("answered", "relayed", "running", "queued") else "red"),
    )


def _details(request: Json) -> Iterator[Text]:
    if request["spans"]:
        times = (("queue", "queue_s"), ("first token", "first_token_s"), ("total", "duration_s"))
        taken = ", ".join(f"{name} {_seconds(request[field])}" for name, field in times if request[field] is not None)
        yield Text(f"{taken}; {', '.join(request['steps']) or 'no steps'}", "dim")
    if request["error"]:
        yield Text(request["error"], "red")
    if miss := request["miss"]:
        place = "" if miss["at_token"] is None else f", from token {miss['at_token']:,}"
        message = "" if miss["message"] is None else f" in message {miss['message']}"
        cost = f": {miss['tokens']:,} tokens, {_seconds(miss['seconds'])}{place}{message}"
        yield Text.assemble((miss["cause"], "" if miss["cause"] == "new-conversation" else "yellow"), cost)
        if miss["cause"] != "new-conversation":
            yield Text(f"{miss['explanation']} {miss['cure']}", "dim")
        if text := miss.get("text"):
            yield Text.assemble(("was ", "dim"), text["before"], (text["was"], "red"))
            yield Text.assemble(("now ", "dim"), text["before"], (text["now"], "green"))


def _name(conversation: int | None) -> Text:
    return Text("-") if conversation is None else Text(f"#{conversation}", _COLOURS[(conversation - 1) % len(_COLOURS)])


def _share(part: int, whole: int) -> str:
    return f"{100 * part // whole}% of {whole:,} tokens" if whole else "none"


def _spread(values: list[float]) -> str:
    if not values:
        return "-"
    median, high = (_seconds(sorted(values)[math.ceil(len(values) * share) - 1]) for share in (0.5, 0.95))
    return f"median {median}, 95th percentile {high}"


def format_size(count: int) -> str:
    return f"{count / 2**20:.1f} MiB" if count < 2**30 else f"{count / 2**30:.1f} GiB"


def _seconds(value: float) -> str:
    if value < 0:
        return f"-{_seconds(-value)}"
    return f"{value * 1000:.0f} ms" if value < 1 else f"{value:.1f} s" if value < 120 else f"{value / 60:.1f} min"
