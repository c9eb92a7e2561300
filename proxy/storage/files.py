"""Which files in a folder belong to a snapshot. All calls block.

Some forks of llama-server write more files beside `FILE`, such as `FILE.ckpt`. Each `FILE.*` is part of its snapshot.
"""

import contextlib
import os
import re
from collections import Counter
from pathlib import Path

from policies.records import NAME_PREFIX

OWN_FILE = re.compile(rf"{NAME_PREFIX}[0-9a-f]{{8}}[0-9a-f-]*(scratch)?\.bin")


def extra_files(folder: Path, name: str = "") -> list[Path]:
    """Lists the extra files, such as `FILE.ckpt`, that forks of llama-server write beside a snapshot `FILE`.

    Without `name`, it lists those of all snapshots in the folder.
    """
    start = f"{name}." if name else NAME_PREFIX
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return [folder / e.name for e in entries if e.name.startswith(start) and ".bin." in e.name and e.is_file()]
    return []


def extra_bytes(folder: Path, name: str = "") -> Counter[str]:
    """Maps each snapshot's name to the total size of the extra files that forks of llama-server wrote beside it.

    With `name`, only that snapshot is counted.
    """
    sizes = Counter[str]()
    for path in extra_files(folder, name):
        sizes[path.name.partition(".")[0] + ".bin"] += size_of(path)
    return sizes


def size_of(path: Path) -> int:
    """Returns a file's size, or 0 if the file is gone, since another proxy may delete it at any time."""
    try:
        return path.stat().st_size
    except OSError:
        return 0


def delete_snapshot(folder: Path, name: str) -> None:
    if name.startswith(NAME_PREFIX) and Path(name).name == name:
        for path in (*extra_files(folder, name), folder / name):
            path.unlink(missing_ok=True)


def delete_strays(folder: Path) -> None:
    """Deletes the `.ckpt` files whose snapshot is gone, which an earlier release of the proxy leaves behind.

    Forks of llama-server write them beside a snapshot. Files with other endings stay, since a file with no snapshot
    beside it may be someone's copy of a snapshot.
    """
    for path in extra_files(folder):
        if path.suffix == ".ckpt" and OWN_FILE.fullmatch(path.stem) and not path.with_suffix("").exists():
            path.unlink(missing_ok=True)
