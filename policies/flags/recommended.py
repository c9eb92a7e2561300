"""Decides which flags a llama-server behind the proxy should get. No other module decides this."""

from collections.abc import Container

from policies.flags.settings import ServerSettings

Flags = dict[str, str | None]  # None for a flag that takes no value
_DRAFTS_TOKENS = 512  # the drafts of all slots fit a batch of this size; the server exits if they do not fit


def recommended_flags(
    given: ServerSettings, slot_dir: str | None, *, has_window: bool = False, offered: Container[str] | None = None
) -> Flags:
    """Returns the llama-server flags to add to the user's settings, so that caching works well behind the proxy.

    None of them changes the context size or the use of VRAM. `slot_dir` is the folder for snapshots, or None if the
    server can be given none. `has_window` is True for a sliding-window model. `offered` holds the flags of the server's
    build, if those are known.
    """
    if given.get("--slots") == "0" or given.serves_predictions:
        return {}  # the proxy can only relay to such a server
    if offered is not None and "--no-slots" in offered and "--slots" not in offered:
        return {}  # the same goes for ik_llama.cpp, which forked before `--slots` and today's /slots
    wanted: Flags = {"--no-cache-idle-slots": None} | ({"--slot-save-path": slot_dir} if slot_dir else {})
    if has_window and given.get("--swa-full") == "1":
        # The RAM cache would keep only the last window, and the server would answer wrongly from that.
        wanted = {"--cache-ram": "0"} | wanted
    flags = {f: v for f, v in wanted.items() if not given.is_set(f) and (offered is None or f in offered)}
    if flags.get("--cache-ram", given.get("--cache-ram")) == "0":
        flags.pop("--no-cache-idle-slots", None)  # there is no RAM cache to put idle slots in
    if has_window and (batch := safe_batch(given)) and (offered is None or "--batch-size" in offered):
        flags["--batch-size"] = batch
    return flags


def safe_batch(given: ServerSettings) -> str | None:
    """Returns the smaller `--batch-size` that a sliding-window model needs, or None if the given size can stay.

    While the server plans a batch of several micro-batches, it can drop cached tokens of the window that the first
    micro-batch still needs.
    """
    has_ring = given.get("--swa-full") != "1"  # under --swa-full the window wraps only once the context is full
    is_too_small = given.speculates and given.ubatch < _DRAFTS_TOKENS
    return str(given.ubatch) if has_ring and given.batch > given.ubatch and not is_too_small else None


def as_words(flags: Flags) -> list[str]:
    return [word for pair in flags.items() for word in pair if word is not None]


def usual_flags(*, can_save: bool = False, keeps_whole_window: bool = False) -> str:
    """Returns the usually recommended llama-server flags as text, for advice to a user whose command is not known."""
    given = ServerSettings({"--swa-full": "1"} | ({"--slot-save-path": "DIR"} if can_save else {}))
    return " ".join(as_words(recommended_flags(given, "DIR", has_window=keeps_whole_window)))
