"""Which prompts are turned into tokens. A request whose slot holds its previous turn is mostly forwarded as it is."""

from policies.cache.slot_cache import Ending, SlotCache
from policies.planning import stops
from policies.planning.rules import RenderFirst
from policies.prompts.fingerprint import CHARS_PER_TOKEN
from policies.prompts.tokens import common_prefix
from policies.state.jobs import Job
from policies.state.server import Server


def before_queueing(job: Job, server: Server) -> list[RenderFirst]:
    """Returns the prompts that must still be turned into tokens before a request is queued for a slot.

    They are the request's own prompt, whose tokens decide on its slot, its conversation's previous prompt, and each
    cached prompt that it may extend.
    """
    if job.prompt is None or not needs_rendering(job, server):
        return []
    with_cut_points = not server.caps.picks_slots or job.change.new_messages >= stops.MANY_MESSAGES
    unread = (cache for cache in server.caches() if cache.prompt is not None and cache.prompt.lacks(cut_points=False))
    alike = (c.prompt for c in unread if job.tokens and 0 < len(c.tokens) == common_prefix(c.tokens, job.tokens))
    wanted = [RenderFirst(job.prompt, with_cut_points)]
    wanted += [RenderFirst(each, with_cut_points=False) for each in (job.previous, *alike) if each]
    return [each for each in wanted if each.prompt.lacks(cut_points=each.with_cut_points)]


def needs_rendering(job: Job, server: Server) -> bool:
    caps = server.caps
    if job.prompt is None or job.prompt.source is None or job.is_unaided or job.request.width != 1:
        return False
    if caps.is_guarded or caps.ignores_cache:
        return caps.is_guarded
    if job.change.new_messages >= stops.MANY_MESSAGES or job.must_recompute or not job.extends:
        return True
    own = server.slot_of(job.conversation)
    return not caps.clears_idle_slots and (own is None or not _is_warm(job, own.cache, server))


def _is_warm(job: Job, cache: SlotCache, server: Server) -> bool:
    """True if a slot caches a request's previous turn, and the proxy could do no better than to forward the request."""
    assert job.conversation is not None
    new_tokens = job.change.new_chars // CHARS_PER_TOKEN
    if not cache.is_of(job.follows) or cache.ending is Ending.CUT_SHORT or cache.scope != job.scope:
        return False
    # Without a pin, the server looks only at slots that hold a tenth of the prompt.
    will_be_found = job.request.can_be_pinned or new_tokens <= 3 * job.conversation.prompt_tokens
    # Where thoughts are dropped the prompt parts further back, and a file may hold more of it than a checkpoint.
    is_guessed = cache.prompt is not job.previous and job.goes_on
    is_known = is_guessed or (
        cache.prompt is job.previous and not (job.change.may_drop_thoughts and job.change.has_thoughts)
    )
    return will_be_found and is_known and new_tokens <= 2 * stops.chunk_tokens(job, server)
