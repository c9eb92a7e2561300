"""Gathers a person's own work from the proxy's folder, and fills in what is missing with the sample work."""

import contextlib
import random
import sqlite3
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import click

from policies.prompts.tokens import Tokens, common_prefix
from policies.records import Kind
from proxy.commands.tune.markup import Markup
from proxy.commands.tune.sample_work import sample_conversations, sample_requests
from proxy.commands.tune.work import Conversation, Request, Work
from proxy.llama.client import Llama
from proxy.llama.replies import Props
from proxy.storage import index
from proxy.storage.history import recorded_counts

_MIN_REQUESTS, _MAX_REQUESTS = 20, 2000
_MIN_REPLIES = 8  # of saved text; fewer cannot be split between the search and its confirmation
_MAX_TOKENS = 300_000  # of saved text, since each drafter is replayed over all of it


async def gather(llama: Llama, props: Props, context_tokens: int, folder: Path) -> tuple[Work, Work]:
    """Returns two workloads for tuning: the one on which server flags are judged, and the built-in sample.

    The first has the user's recorded request sizes and saved conversations, and takes from the sample whichever of the
    two is too scarce. The sample's text is safe to use for any check.
    """
    file = Path(props.model_path or "")
    names = {Path(props.model_alias or "").name, file.name, file.stem} - {""}  # a router names a model by its stem
    markup = await Markup.read(llama)
    samples = await sample_conversations(llama, markup)
    sample = Work(
        sample_requests(context_tokens), _shuffled_replies(samples), "the built-in agent workload", markup.enders
    )
    try:
        counts, saved = recorded_counts(folder, names, _MAX_REQUESTS), list(_saved_tokens(folder, names))
    except (OSError, sqlite3.Error, index.NewerFormat) as error:
        raise click.ClickException(f"cannot read your recorded work in {folder}: {error}") from None
    requests = [Request(max(0, min(size, context_tokens) - new), new, reply) for size, new, reply in counts]
    conversations = [Conversation(tokens, list(markup.find_replies(tokens))) for tokens in saved]
    replies = _shuffled_replies(conversations)
    has_requests, has_text = len(requests) >= _MIN_REQUESTS, len(replies) >= _MIN_REPLIES
    sizes = f"your last {len(requests):,} requests" if has_requests else "the built-in mix of requests"
    text = f"{len(replies):,} replies in your saved conversations" if has_text else "the built-in text"
    work = Work(
        requests if has_requests else sample.requests,
        replies if has_text else sample.replies,
        f"{sizes}, and {text}" if has_requests or has_text else sample.source,
        markup.enders,
    )
    if has_requests and has_text:
        kept = fmean(len(conversation.replies[number]) for conversation, number in replies)
        work = replace(work, text_share=min(1.0, kept * len(requests) / max(1, work.reply_tokens)))
    return work, sample


def _shuffled_replies(conversations: list[Conversation]) -> list[tuple[Conversation, int]]:
    replies = [(each, number) for each in conversations for number in range(len(each.replies))]
    return random.Random(0).sample(replies, len(replies))


def _saved_tokens(folder: Path, model_names: Collection[str]) -> Iterator[Tokens]:
    """Yields the tokens of the model's conversations that are saved in `folder`, the latest first, up to a total size.

    One that is mostly a prefix of one already yielded, such as an earlier state or a branch, is left out.
    """
    if not (path := folder / index.FILE_NAME).is_file():
        return
    with contextlib.closing(index.Index.copy_of(path)) as stored:
        namespaces = {model.namespace for model in stored.models() if model.name in model_names}
        snapshots = [snapshot for snapshot, _ in stored.finished(stored.uses())]
    taken: list[Tokens] = []
    for each in sorted(snapshots, key=lambda snapshot: -snapshot.used_at):
        is_new = all(common_prefix(each.tokens, other) < len(each.tokens) * 0.9 for other in taken)
        is_wanted = (
            each.kind is Kind.CONVERSATION and each.namespace in namespaces and min(each.tokens, default=-1) >= 0
        )
        if is_new and is_wanted and sum(map(len, taken)) < _MAX_TOKENS:
            taken.append(each.tokens)
            yield each.tokens
