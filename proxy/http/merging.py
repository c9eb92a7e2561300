"""Serves a request that the chat template would refuse for its second or later system messages."""

from dataclasses import replace

import msgspec

from policies.prompts.fingerprint import SYSTEM_ROLES
from policies.views import Feature
from proxy import headers
from proxy.http.incoming import Incoming
from proxy.llama.client import ServerError
from proxy.telemetry.trace import Trace
from proxy.upstream.fleet import Fleet
from proxy.upstream.template_check import layout_of


async def as_the_template_takes_it(incoming: Incoming, fleet: Fleet, trace: Trace) -> Incoming:
    """Returns the request with its later system messages merged into others, if the chat template needs that.

    Some templates refuse a second system message. In every other case the request is returned unchanged.
    """
    prompt, dialect = incoming.prompt, incoming.dialect
    if prompt is None or prompt.fingerprint.is_raw or Feature.MERGING in fleet.settings.without:
        return incoming
    if not (layout := layout_of(chat := prompt.chat or dialect.chat_form(incoming.fields))):
        return incoming
    model, query = incoming.model, incoming.request.query
    upstreams = await fleet.serving(model, headers.credentials_of(incoming.request.headers))
    loaded = {each: found for each in upstreams if (found := each.connections.get(each.model_id(model)))}
    if any(connection.template.takes(layout) for connection in loaded.values()):
        return incoming
    try:
        merged_chat = dialect.chat_form(fields := dialect.with_one_system_message(incoming.fields))
    except (TypeError, KeyError, AttributeError):
        return incoming  # the server has the last word on a malformed message
    for upstream in loaded or upstreams[:1]:
        try:
            async with upstream.keeping_loaded(model, query):
                connection = await upstream.connection(model, query)
                if connection is None or not await connection.template.needs_merging(chat, merged_chat):
                    return incoming
        except ServerError:
            return incoming  # the request then meets that fault itself, and is retried or answered as any other
    merged = replace(incoming, fields=fields, body=msgspec.json.encode(fields), unmerged=chat)
    merged.share.take_estimate(len(merged.body))
    merged.read_prompt()
    trace.merged_system_messages = sum(message["role"] in SYSTEM_ROLES for message in chat["messages"][1:])
    return merged
