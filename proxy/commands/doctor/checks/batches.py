"""Whether a chat history is prefilled in whole batches."""

from proxy.commands.doctor.report import Finding, Inconclusive, Outcome, Passed, Report
from proxy.commands.doctor.server import ExaminedServer
from proxy.llama.client import Json

SPLIT_FIX = (
    "Upgrade to llama.cpp b11434 or later, and leave --checkpoint-min-step at its default. "
    "Or start it with `usher run`, which prefills in whole batches."
)
_USER_MESSAGES = 12


async def split_batches(server: ExaminedServer, _: Report) -> Outcome:
    turns = range(2 * _USER_MESSAGES - 1)
    chat = {"messages": [{"role": ("user", "assistant")[turn % 2], "content": f"Step {turn}"} for turn in turns]}
    tokens = await server.llama.tokenize(await server.llama.render(chat))
    as_chat = await _count_batches(server, "/v1/chat/completions", chat | {"max_tokens": 1})
    # The same tokens without their roles show what the batch size and checkpoints alone cost.
    as_tokens = await _count_batches(server, "/completion", {"prompt": tokens, "n_predict": 1})
    measurement = {
        "user_messages": _USER_MESSAGES,
        "tokens": len(tokens),
        "batches": as_chat,
        "batches_needed": as_tokens,
    }
    summary = (
        f"Batches for a history of {_USER_MESSAGES} user messages ({len(tokens)} tokens): {as_chat}. "
        f"For the same tokens as plain text: {as_tokens}."
    )
    if as_chat - as_tokens < _USER_MESSAGES // 2:
        return Passed("split-batches", summary, measurement)
    return Finding("split-batches", "slow", f"Every user message ends a batch. {summary}", SPLIT_FIX, measurement)


async def _count_batches(server: ExaminedServer, path: str, body: Json) -> int:
    """Sends a request with the cache off, and returns the number of batches in which its prompt was prefilled.

    The server reports progress once per batch, so the count needs no --metrics and ignores other clients.
    """
    body |= {"id_slot": await server.claim(server.slots[0]), "cache_prompt": False, "return_progress": True}
    reports = [event.get("prompt_progress", {}) async for event in server.llama.stream(path, body)]
    batches = len({report["processed"] for report in reports if report.get("processed")})
    if not batches:
        raise Inconclusive("the server does not report a prompt's progress")
    return batches
