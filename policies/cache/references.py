"""Telling whether a restarted server computes what it did when the stored snapshots were made.

A short prompt cannot show settings that matter only at distant positions, such as the RoPE base. So one long snapshot
of each model is its reference: the proxy notes the log-probabilities that follow it, and asks for them again.

Real weights amplify rounding, so the same tokens in other cells, or in another batch, move those by up to 0.27. Only a
reference that was noted as it is asked again can be held to a tight limit.
"""

from collections.abc import Iterable

from policies.records import Logprobs, Reference, Snapshot

LOGPROBS = 10
_COMPARED = 3
_TOLERANCE, _UNLIKE_TOLERANCE = 0.05, 0.5
_LONG_ENOUGH_TOKENS = 4096


def reference_of(snapshots: Iterable[Snapshot]) -> Snapshot | None:
    return next((snapshot for snapshot in snapshots if snapshot.reference is not None), None)


def vouches_for(reference: Snapshot, snapshot: Snapshot) -> bool:
    reach = len(reference.tokens)
    return reach >= _LONG_ENOUGH_TOKENS or len(snapshot.tokens) < 2 * reach


def is_better(snapshot: Snapshot, reference: Snapshot | None) -> bool:
    """True if `snapshot` should become the one that is used to check a model's output after a server restart.

    It should if there is no such `reference` yet, if the reference is short and the snapshot at least twice as long, or
    if the snapshot is long enough and under half the reference's length, and so quicker to restore.
    """
    if reference is None or not vouches_for(reference, snapshot):
        return True
    return _LONG_ENOUGH_TOKENS <= len(snapshot.tokens) < len(reference.tokens) / 2


def agree(reference: Reference, now: Logprobs, *, knows_settings: bool) -> bool:
    """True if the log-probabilities that the server gives `now` match those recorded earlier for the same snapshot.

    Only the likeliest tokens are compared. Values that were recorded under other conditions get a looser limit, for
    rounding. That applies only if the server's settings are known, since otherwise nothing else could show a change.
    """
    noted, tolerance = (
        reference.logprobs,
        _UNLIKE_TOLERANCE if knows_settings and not reference.is_alike else _TOLERANCE,
    )
    likeliest = sorted(noted, key=noted.__getitem__, reverse=True)[:_COMPARED]
    return bool(likeliest) and all(token in now and abs(noted[token] - now[token]) <= tolerance for token in likeliest)
