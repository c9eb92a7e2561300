"""What a restore costs beside a draft model or MTP.

No file holds the draft's own cache, so after a restore the draft has not seen the start of the prompt. The answer
stays the same, but the model may accept fewer drafts, and then takes more steps for a reply. How many more depends on
the kind of draft and on the text, so it is measured.
"""

from policies.records import Acceptance, Drafts

_ENOUGH_TOKENS = 32
_MEMORY_TOKENS = 4096  # only about so many of the latest reply tokens count
_FORGOTTEN_TOKENS = 65536  # a measured loss fades over so many tokens, so that restores are tried again in the end
_NOISE = 0.1  # acceptance differs by about this share from one text to another
_ASSUMED_LOSS = 0.5  # the share of accepted drafts taken to be lost, until replies after a restore are counted


def counted(drafts: Drafts, reply: Acceptance, *, is_restored: bool) -> Drafts:
    """Returns the statistics of accepted draft tokens in speculative decoding, updated with one more reply.

    Replies that follow the restore of a snapshot are counted apart from the others.
    """
    if is_restored:
        return Drafts(drafts.computed, _added(drafts.restored, reply))
    return Drafts(_added(drafts.computed, reply), _faded(drafts.restored, reply.tokens / _FORGOTTEN_TOKENS))


def lost_share(drafts: Drafts) -> float:
    """Returns the share of a reply's time that is lost because fewer draft tokens are accepted after a restore.

    A restored snapshot lacks the cache of speculative decoding's draft model. The share is 0 until enough replies
    without a restore have been counted.
    """
    computed, restored = drafts.computed, drafts.restored
    if computed.tokens < _ENOUGH_TOKENS:
        return 0.0
    usual = computed.accepted / computed.tokens
    after = restored.accepted / restored.tokens if restored.tokens >= _ENOUGH_TOKENS else usual * _ASSUMED_LOSS
    share = 1 - (1 - usual) / (1 - after) if after < usual else 0.0
    return share if share > _NOISE else 0.0


def are_worse(drafts: Drafts) -> bool:
    """True if speculative decoding has been measured, not only assumed, to work worse after restoring a snapshot."""
    return drafts.restored.tokens >= _ENOUGH_TOKENS and lost_share(drafts) > 0


def _added(old: Acceptance, new: Acceptance) -> Acceptance:
    old = _faded(old, new.tokens / _MEMORY_TOKENS)
    return Acceptance(old.tokens + new.tokens, old.accepted + new.accepted)


def _faded(old: Acceptance, age: float) -> Acceptance:
    return Acceptance(old.tokens / (1 + age), old.accepted / (1 + age))
