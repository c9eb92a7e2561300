"""The proof, once for each model, that the server reads a sliding window's padded file as the state that it saved.

It compares bytes and not answers, which real weights move with the order of the cells alone. The server saves only the
cells that a later token can see. So if it saves the very same window again after a restore, it has read every cell
right, and hides the added one.
"""

from collections.abc import Generator
from dataclasses import replace

from policies.calls import Erase, Failed, Prefill, Prefilled, Restore, Result, Transferred, Window
from policies.planning.probes import probe, scratch_file, try_calls
from policies.planning.rules import FILLER, OVERWRITE, Decision, Procedure, scrub
from policies.prompts.tokens import pack
from policies.state.jobs import Attempt
from policies.state.server import Server

_BEYOND_WINDOW_TOKENS = 16
_USUAL_WINDOWS = (128, 256, 512, 1024, 2048, 4096, 8192)
_AWAITED_S = 1.5  # a proof that would take longer is left to a pause


def vet(attempt: Attempt, server: Server) -> Procedure:
    """Turns on the restoring of cache files for a model, and first yields the steps of a test if the model needs one.

    A sliding-window model whose files the proxy must pad is tested once, to prove that the server reads them correctly.
    The test also finds the window's size. Restores stay off if it fails or is put off.
    """
    caps, models = server.caps, server.catalog.models
    assert caps.namespace is not None
    is_proved = models[caps.namespace].proven_window is not None and bool(server.info.window_tokens)
    if caps.pads_window and not caps.why_no_restores and not is_proved and not (yield from _prove(attempt, server)):
        return
    caps.allow_restores((caps.pads_window and models[caps.namespace].proven_window) or caps.state_bytes)
    server.costs.observe_sizes(*caps.state_bytes)


def give_up(why: str, server: Server) -> None:
    server.caps.forbid_restores(why)
    server.log("info", "snapshots are off", why=why)


def _prove(attempt: Attempt, server: Server) -> Generator[Decision, None, bool]:
    """Yields the steps that test whether the server correctly restores a padded cache file of a sliding-window model.

    It prefills until a saved file holds less than the whole prompt, then restores that file and saves it again to
    compare. A failed test turns restores off. Returns False only if the test is put off until the server is idle.
    """
    known, save = server.info.window_tokens, scratch_file(server, tests_window=True)
    results: list[Result | None] = []
    # The erase keeps the server from copying a reference that has just been restored to its RAM cache.
    yield [probe(Erase())]
    for size in (window + _BEYOND_WINDOW_TOKENS for window in ((known,) if known else _USUAL_WINDOWS)):
        if _is_for_a_pause(size, attempt, server):
            server.caps.defer_proof(is_deferred=True)
            return False
        tokens = pack(FILLER + position * 7 % 997 for position in range(size + 2))
        results = yield from try_calls(attempt, Prefill(tokens, size, is_cached=bool(results)), save)
        if not isinstance(results[-1], Transferred) or results[-1].window is not None:
            break
    if isinstance(results[-1], Transferred) and results[-1].window is not None:
        calls = Erase(), OVERWRITE, Erase(), Restore(save.name), save, Prefill(tokens, size + 2, size)
        results += yield from try_calls(attempt, *calls, scratch_file(server))
    match results:
        case [
            _,
            Transferred(window=Window() as window) as padded,
            *_,
            Transferred() as again,
            Prefilled() as warm,
            Transferred() as longer,
        ] if again.window == window and known in (None, 0, window.tokens) and warm.reused_tokens == size:
            _keep(window, padded, longer, server)
        case [*_, last]:
            failure = last.message if isinstance(last, Failed) else "another state"
            give_up(f"the test of a padded sliding window gave: {failure}", server)
            # The last save deletes the padded file.
            yield [*scrub(server, erase_first=True), probe(scratch_file(server))]
    return True


def _keep(window: Window, padded: Transferred, longer: Transferred, server: Server) -> None:
    """Stores the size of a model's sliding window, and the fixed bytes and the bytes per token of its cache files.

    The byte counts come from two test files: `padded` has one more cell in its window, and `longer` has two more tokens
    outside it.
    """
    per_token = (longer.size_bytes - padded.size_bytes + server.caps.file_growth[1]) / 3
    sizes = longer.size_bytes - per_token * longer.tokens, per_token
    server.caps.observe_window(window.tokens)
    server.catalog.keep_model(replace(server.catalog.models[server.caps.namespace or ""], proven_window=sizes))


def _is_for_a_pause(tokens: int, attempt: Attempt, server: Server) -> bool:
    """True if the test of a sliding-window model's cache files should be put off until the server is idle.

    That is so if the test's prefill would be long, going by the speed of the test prompts so far, or if a request is
    waiting at a router.
    """
    caps = server.caps
    if (
        caps.defers_proof is not None
        or not caps.pins_use_ram_cache
        or attempt.job.is_in_pause
        or server.is_shutting_down
    ):
        return False
    done = (entry.result for entry in attempt.log if isinstance(entry.result, Prefilled))
    longest = max(done, key=lambda result: result.prefilled_tokens, default=None)
    is_long = longest is not None and longest.seconds * tokens > _AWAITED_S * longest.prefilled_tokens
    return is_long or (server.info.is_in_router and any(server.requests()))
