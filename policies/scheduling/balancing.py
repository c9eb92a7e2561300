"""Which server takes a new conversation: the one where it will start soonest."""

from policies.prompts.fingerprint import CHARS_PER_TOKEN, Fingerprint
from policies.state.server import Server

_TURNS = 4  # a conversation stays with its server, so it meets the same crowd again
_LOAD_MODEL_S = 30.0  # a guess, so that a router that has the model loaded goes first


def expected_wait(own: Fingerprint, server: Server | None, arriving: list[Fingerprint]) -> tuple[bool, float]:
    """Returns whether a new request would find no free slot on this server, and its expected wait in seconds.

    The wait includes the requests that are `arriving` before it.
    """
    if server is None:
        return True, _LOAD_MODEL_S + len(arriving)
    seated = (slot.cache.conversation for slot in server.table.slots)
    present = {conversation.fingerprint.preamble for conversation in seated if conversation}
    running = [attempt for attempt in server.serving() if attempt.verdict is None]
    tokens = sum(max(0, each.job.size_tokens - each.position) for each in running if not each.has_first_token)
    for each in (*arriving, own):
        tokens += (each.chars - (each.preamble_chars if each.preamble in present else 0)) // CHARS_PER_TOKEN
        present.add(each.preamble)
    ahead, slot_count = len(running) + len(arriving), server.info.slot_count
    # A turn in progress slows those beside it; with no slot free, whole turns must end first.
    turns = ahead / slot_count + max(0, ahead + 1 - slot_count)
    return ahead >= slot_count, server.costs.prefill_seconds(tokens) + _TURNS * turns * (
        server.costs.turn_seconds or 1.0
    )
