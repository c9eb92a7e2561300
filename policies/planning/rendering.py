"""Which prompts are rendered into tokens. A warm turn is forwarded as it is."""

from policies.cache.costs import MIN_GAIN_TOKENS
from policies.cache.slot_cache import Ending, SlotCache
from policies.planning import stops
from policies.planning.rules import RenderFirst
from policies.prompts.fingerprint import CHARS_PER_TOKEN
from policies.state.jobs import Job
from policies.state.server import Server


def before_queueing(job: Job, server: Server) -> RenderFirst | None:
    """The tokens decide on the slot and on whom to wait for. The previous prompt shows how much of a slot is good."""
    if job.prompt is None or not needs_rendering(job, server):
        return None
    with_cut_points = not server.caps.picks_slots or job.change.new_messages >= stops.MANY_MESSAGES
    if job.prompt.lacks(cut_points=with_cut_points):
        return RenderFirst(job.prompt, with_cut_points)
    if job.previous is not None and job.previous.lacks(cut_points=False):
        return RenderFirst(job.previous, with_cut_points=False)
    return None


def needs_rendering(job: Job, server: Server) -> bool:
    caps = server.caps
    if job.prompt is None or job.prompt.source is None or job.is_unaided or job.request.width != 1:
        return False
    if caps.is_guarded or caps.ignores_cache:
        return caps.is_guarded
    if job.change.new_messages >= stops.MANY_MESSAGES or job.must_recompute or not job.extends:
        return True
    if caps.clears_idle_slots:
        return False
    own = server.slot_of(job.conversation)
    return own is None or not _is_warm(job, own.cache, server) or _may_lack_checkpoint(job, own.cache, server)


def _is_warm(job: Job, cache: SlotCache, server: Server) -> bool:
    assert job.conversation is not None
    new_tokens = job.change.new_chars // CHARS_PER_TOKEN
    if cache.prompt is None or cache.ending is not Ending.REPLY or cache.scope != job.scope:
        return False
    # Without a pin, the server looks only at slots that hold a tenth of the prompt.
    will_be_found = job.request.can_be_pinned or new_tokens <= 3 * job.conversation.prompt_tokens
    return will_be_found and new_tokens <= 2 * stops.chunk_tokens(job, server)


def _may_lack_checkpoint(job: Job, cache: SlotCache, server: Server) -> bool:
    conversation, caps = job.conversation, server.caps
    assert conversation is not None
    size = conversation.prompt_tokens
    is_missing = cache.checkpoint_before(size) + MIN_GAIN_TOKENS < size and not conversation.reply_was_reused
    may_need_snapshot = (job.change.may_drop_thoughts or is_missing) and caps.memory.uses_checkpoints
    return stops.needs_tail_checkpoint(job, server) or (may_need_snapshot and caps.uses_snapshots)
