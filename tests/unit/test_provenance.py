"""Two servers share snapshots only if they have loaded files with the same content."""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from proxy import system
from proxy.llama.model_files import LocalServer
from proxy.llama.replies import Adapter, Props
from proxy.llama.server_command import Invocation
from proxy.storage import labels
from proxy.storage.index import FILE_NAME
from proxy.storage.store import Store
from proxy.upstream.provenance import Provenance, Unproven, establish

FILES = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "eyes.gguf", "lora.gguf", "mood.gguf", "tone.gguf"]
FILES += ["draft.gguf"]
WORDS = ["llama-server", "-mm", "eyes.gguf", "--control-vector", "mood.gguf", "--control-vector-scaled", "tone.gguf:2"]
WORDS += ["-md", "draft.gguf"]
BUILD = "libllama.so"
TICK_S = 0.02  # a file system's clock moves in steps


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "models").mkdir()
    for name in (*FILES, BUILD):
        (folder / name).write_text("old")
    return folder


def rewrite(path, text="new"):
    """Keeps its inode, its size and its modification time."""
    time.sleep(TICK_S)
    stat = path.stat()
    path.write_text(text)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


async def start(folder, *, started_at=None, sees_process=True, is_fresh=True, words=WORDS):
    """Runs a proxy until it has read the files."""
    store = Store(folder.parent)
    await store.open()
    process = (
        LocalServer(Invocation(words, {}, folder), started_at or time.time() + 1, [folder / BUILD])
        if sees_process
        else None
    )
    props = Props(model_path=str(folder / FILES[0]), modalities={"vision": sees_process})
    adapters, others = [Adapter(str(folder / "lora.gguf"), 1.0)], asyncio.all_tasks()
    try:
        return await establish(labels.Labels(store), props, adapters, process, is_fresh=is_fresh)
    finally:
        await asyncio.gather(*asyncio.all_tasks() - others)
        await store.close()


@pytest.mark.parametrize("name", FILES)
async def test_a_file_that_is_rewritten_with_its_size_and_date_is_another_file(folder, name):
    first = await start(folder)
    assert await first.still_holds()
    rewrite(folder / name)
    assert not await first.still_holds()
    assert (await start(folder)).labels != first.labels
    rewrite(folder / name, "old")
    assert (await start(folder)).labels == first.labels


async def test_a_new_build_is_another_model_but_does_not_disturb_the_server_that_runs(folder):
    first = await start(folder)
    rewrite(folder / BUILD)
    assert await first.still_holds()
    assert (await start(folder)).labels != first.labels


async def test_a_copy_is_the_same_file_and_is_read_only_once(folder, monkeypatch):
    first = await start(folder)
    shutil.copytree(folder.rename(folder.with_name("moved")), folder)
    assert (await start(folder)).labels == first.labels
    monkeypatch.setattr(labels, "_digest_of_part", None)
    assert (await start(folder)).labels == first.labels


async def test_a_file_that_takes_too_long_to_read_counts_as_new(folder, monkeypatch):
    first = await start(folder)
    rewrite(folder / FILES[0], "old")
    monkeypatch.setattr(labels, "_PATIENCE_S", 0)
    second = await start(folder)
    assert first.labels != second.labels == (await start(folder)).labels


@pytest.mark.parametrize("how", ["rewritten", "linked", "folder moved"])
async def test_a_file_that_is_newer_than_the_server_proves_nothing(folder, how):
    other = Path(shutil.copytree(folder, folder.with_name("other")))
    time.sleep(TICK_S)
    started_at = time.time()
    await start(folder, started_at=started_at)
    time.sleep(TICK_S)
    if how == "rewritten":
        rewrite(folder / FILES[1])
    elif how == "linked":
        (folder / FILES[1]).unlink()
        (folder / FILES[1]).symlink_to(other / FILES[1])
    else:
        folder.rename(folder.with_name("moved"))
        other.rename(folder)
    with pytest.raises(Unproven, match="since the server loaded it"):
        await start(folder, started_at=started_at)


async def test_a_sidecar_takes_a_new_file_only_from_a_server_that_has_just_started(folder):
    first = await start(folder, sees_process=False)
    assert (await start(folder, sees_process=False, is_fresh=False)).labels == first.labels
    rewrite(folder / FILES[0])
    with pytest.raises(Unproven):
        await start(folder, sees_process=False, is_fresh=False)
    assert (await start(folder, sees_process=False)).labels != first.labels


async def test_a_file_that_cannot_be_seen_proves_nothing(folder):
    with pytest.raises(Unproven, match="projector"):
        await start(folder, words=[])
    (folder / FILES[1]).unlink()
    with pytest.raises(Unproven, match="cannot see"):
        await start(folder)
    assert Provenance().labels != Provenance().labels


async def test_an_earlier_release_can_still_read_the_index(folder):
    await start(folder)
    database = sqlite3.connect(folder.parent / FILE_NAME)
    assert database.execute("PRAGMA user_version").fetchone() == (5,)
    assert len(database.execute("SELECT * FROM models").description) == 8
    database.close()


def test_a_file_that_was_written_just_before_a_process_is_older_than_it(tmp_path):
    for _ in range(20):
        (path := tmp_path / "model.gguf").write_text("weights")
        with psutil.Popen(["cat"], stdin=subprocess.PIPE) as process:
            assert path.stat().st_ctime < system.started_at(process) <= time.time() + TICK_S
