"""The flags that the proxy adds to a llama-server that it starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_NAMES = {
    "model": (("-m", "--model"), "LLAMA_ARG_MODEL"),
    "ubatch": (("-ub", "--ubatch-size"), "LLAMA_ARG_UBATCH"),
    "batch": (("-b", "--batch-size"), "LLAMA_ARG_BATCH"),
    "cache_ram": (("-cram", "--cache-ram"), "LLAMA_ARG_CACHE_RAM"),
    "slot_save_path": (("--slot-save-path",), ""),
    "api_key": (("--api-key",), "LLAMA_API_KEY"),
    "api_prefix": (("--api-prefix",), "LLAMA_ARG_API_PREFIX"),
    "port": (("--port",), ""),
    "host": (("--host",), ""),
}
_DEFAULT_UBATCH, _DEFAULT_BATCH = 512, 2048


@dataclass(frozen=True, slots=True)
class ServerCommand:
    words: Sequence[str]
    environment: Mapping[str, str]

    def value(self, setting: str) -> str | None:
        """As llama-server reads it: the last flag wins, and a flag wins over its variable."""
        flags, variable = _NAMES[setting]
        pairs = zip(self.words, self.words[1:], strict=False)
        given = [value for word, value in pairs if word.replace("_", "-") in flags]
        return given[-1] if given else self.environment.get(variable)

    @property
    def keeps_whole_window(self) -> bool:
        flagged = any(word.replace("_", "-") == "--swa-full" for word in self.words)
        return flagged or self.environment.get("LLAMA_ARG_SWA_FULL", "").lower() in ("1", "true", "on", "enabled")

    @property
    def hides_slots(self) -> bool:
        return "--no-slots" in self.words

    @property
    def ubatch(self) -> int:
        ubatch, batch = self.value("ubatch") or "", self.value("batch") or ""
        size = int(ubatch) if ubatch.isdecimal() else _DEFAULT_UBATCH
        limit = int(batch) if batch.isdecimal() else _DEFAULT_BATCH
        return max(1, min(size or limit, limit))

    def without_address(self) -> list[str]:
        address = {i + offset for i, word in enumerate(self.words) if word in ("--host", "--port") for offset in (0, 1)}
        return [word for i, word in enumerate(self.words) if i not in address]

    def flags_to_add(self, slot_dir: str, *, snapshots_work: bool) -> list[str]:
        """None of them changes the context size or the use of VRAM."""
        flags = []
        if snapshots_work and self.value("cache_ram") is None:
            flags += ["--cache-ram", "0"]
        if snapshots_work and self.value("slot_save_path") is None:
            flags += ["--slot-save-path", slot_dir]
        return flags
