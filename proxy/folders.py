"""Where the project keeps files that it can make again."""

import os
from pathlib import Path

from proxy import system


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or system.user_cache()) / "llama-usher"


def default_slot_dir() -> Path:
    return cache_dir() / "slots"
