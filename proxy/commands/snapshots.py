"""`usher snapshots`: lists or deletes the snapshots on the disk. Both commands are safe beside a running proxy."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.table import Table

from policies.records import Kind
from proxy.commands.options import FOLDER
from proxy.commands.status import format_size
from proxy.folders import default_slot_dir
from proxy.storage.files import OWN_FILE, delete_snapshot, delete_strays, extra_bytes
from proxy.storage.index import FILE_NAME, Damaged, Index, NewerFormat
from proxy.storage.runs import living_runs

_KINDS = {Kind.CONVERSATION: "conversation", Kind.SHARED: "shared prefix", Kind.SPARE: "part of a prompt"}
_slot_dir = click.option(
    "--slot-dir",
    "folder",
    type=FOLDER,
    envvar="USHER_SLOT_DIR",
    default=default_slot_dir,
    show_default="llama-usher/slots in your cache folder",
    help="The folder, as `usher status` names it.",
)


@click.group()
def snapshots() -> None:
    """Show or delete the saved conversations."""


@snapshots.command("list")
@_slot_dir
def list_all(folder: Path) -> None:
    """Show them, the last used first."""
    with _opened(folder) as index:
        models = {model.namespace: model.name for model in index.models()}
        on_disk = index.finished(name for name in index.uses() if (folder / name).is_file())
    extras = extra_bytes(folder)
    found = sorted((replace(s, extra_bytes=extras[s.name]) for s, _ in on_disk), key=lambda each: -each.used_at)
    table = Table("Last used", "Model", "Kind", "Tokens", "Size", box=box.SIMPLE_HEAD, pad_edge=False)
    for each in found:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(each.used_at))
        table.add_row(
            used,
            models.get(each.namespace) or "-",
            _KINDS[each.kind],
            f"{len(each.tokens):,}",
            format_size(each.disk_bytes),
        )
    if found:
        Console(markup=False).print(table)
    click.echo(f"{_count(len(found))}, {format_size(sum(each.disk_bytes for each in found))}, in {folder}")


@snapshots.command()
@_slot_dir
def clear(folder: Path) -> None:
    """Delete every snapshot in the folder. Other files stay."""
    # The files are listed before the rows are read, since a running proxy writes a snapshot's row before its file.
    files = {path.name for path in folder.glob("*.bin") if OWN_FILE.fullmatch(path.name) and path.is_file()}
    with _opened(folder, discards_damaged=True) as index:
        finished, unfinished = set(index.uses()), dict(index.unfinished())
        alive = living_runs(folder) if folder.is_dir() else set()
        for name in (name for name in {*files, *finished, *unfinished} if unfinished.get(name) not in alive):
            delete_snapshot(folder, name)
            index.remove(name)
        delete_strays(folder)
        index.empty_log()
        (folder / FILE_NAME).with_suffix(".damaged").unlink(missing_ok=True)
    click.echo(f"Deleted {_count(len(finished | (files - unfinished.keys())))} from {folder}")


def _count(number: int) -> str:
    return f"{number} snapshot{'' if number == 1 else 's'}"


@contextlib.contextmanager
def _opened(folder: Path, *, discards_damaged: bool = False) -> Iterator[Index]:
    path = folder / FILE_NAME
    if not folder.is_dir() and folder != default_slot_dir():
        raise click.BadParameter(f"there is no folder {folder}", param_hint="--slot-dir")
    try:
        try:
            index = Index(path if path.exists() else None)
        except Damaged:
            if not discards_damaged:
                raise
            path.unlink()
            index = Index(None)
        with contextlib.closing(index):
            yield index
    except (OSError, sqlite3.Error, NewerFormat) as error:
        raise click.ClickException(f"cannot use {path}: {error}") from None
