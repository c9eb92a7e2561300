"""Keeps snapshots out of backups, since they are large, short-lived and private. All calls block."""

import contextlib
import re
from pathlib import Path

from policies.records import NAME_PREFIX
from proxy import system
from proxy.folders import default_slot_dir
from proxy.storage.files import OWN_FILE

_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# llama-usher's snapshots. See https://bford.info/cachedir/\n"
_OWN = re.compile(rf"{OWN_FILE.pattern}(\..+)?|{NAME_PREFIX}(index|history)\..+|{NAME_PREFIX}[0-9a-f]+\.lock")
_FINDERS_FILE = ".DS_Store"


def exclude_folder(folder: Path) -> bool:
    """Marks the snapshots so that backup tools skip them, and returns True if their whole folder was marked.

    If the folder is not the default one and also holds the user's files, only the proxy's files are marked, since the
    user's files need their backup.
    """
    if _is_default(folder):
        system.exclude_from_backups(folder)
        with contextlib.suppress(OSError):
            (tag := folder / "CACHEDIR.TAG").touch(mode=0o600)
            if not tag.stat().st_size:
                tag.write_text(_TAG)
        return True
    paths = [path for path in folder.iterdir() if path.name != _FINDERS_FILE]
    own = [path for path in paths if _OWN.fullmatch(path.name)]
    for path in [folder] if own == paths else own:
        system.exclude_from_backups(path)
    return own == paths


def _is_default(folder: Path) -> bool:
    try:
        return folder.samefile(default_slot_dir())
    except (OSError, RuntimeError, KeyError):  # a service may have no home folder
        return False
