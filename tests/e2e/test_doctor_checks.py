"""Each finding, present and absent, on real servers."""

import shlex

import pytest

from proxy.commands.doctor.checks import slots
from proxy.commands.doctor.checkup import CHECKS
from proxy.commands.doctor.report import Inconclusive, Report
from proxy.commands.doctor.server import connect
from proxy.llama.client import Llama, open_session
from tests.rig.builds import BUILDS
from tests.rig.doctor import diagnose, run_doctor
from tests.rig.models import model_path
from tests.rig.projector import write_projector

pytestmark = pytest.mark.slow

NEEDS_SAVING = {"restore-useless", "stale-checkpoints"}


def examine(server):
    report = diagnose("--upstream", server.url)
    assert sorted([*report.found, *report.passed, *report.not_checked]) == sorted(CHECKS)
    assert all(finding["fix"] and finding["measurement"] for finding in report["findings"])
    assert not any(slot["is_processing"] for slot in server.get("/slots").json())
    return report


def on(rig, **findings_by_build):
    """What this build shows whatever its flags, and what the test expects of it besides."""
    return {*findings_by_build.get(rig.build, ()), *(["split-batches"] if rig.build == "b9864" else [])}


def test_a_server_with_no_flags(rig):
    report = examine(rig.server("dense", "-c", 1024))
    swap = report.found.pop("slow-cache-update", None) or report.passed["slow-cache-update"]  # a matter of time
    assert swap["measurement"]["tokens"] == 256
    assert set(report.found) == on(rig) | {"idle-slots-cleared", "shared-pool", "no-slot-saving"}
    assert set(report.not_checked) == NEEDS_SAVING
    assert report.found["idle-slots-cleared"]["measurement"]["reused_tokens"] == 0
    assert report["recommended"]["flags"] == ["--no-cache-idle-slots", "--slot-save-path", "usher-slots"]
    assert "-c 1024 -np 4 -kvu" in report["recommended"]["command"]


@pytest.mark.extended
@pytest.mark.parametrize("build", BUILDS)
def test_swapping_a_large_context_is_timed(rig, build):
    rig.build = build
    # A full context is 800 MB here.
    report = examine(rig.server("dense", "-c", 131072, "-ctk", "f32", "-ctv", "f32"))
    measured = (report.found | report.passed)["slow-cache-update"]["measurement"]
    assert measured["tokens"] == 4096
    assert ("slow-cache-update" in report.found) is (measured["full_context_freeze_s"] >= 0.25)


def test_a_divided_pool_with_slot_saving_is_clean(rig):
    report = examine(rig.server("dense", "-c", 1024, "-np", 2, *rig.without_ram_cache))
    assert set(report.found) == on(rig)
    assert not report.not_checked
    [left] = rig.slot_dir.iterdir()
    assert left.name == "usher-doctor.bin"
    assert left.stat().st_size < 10_000


def test_a_hybrid_model_in_a_shared_pool_that_keeps_idle_slots(rig):
    flags = ["--checkpoint-min-step", 0] if rig.build == "b11434" else []
    report = examine(rig.server("hybrid", "-c", 1024, "-np", 2, "-kvu", *rig.recommended, *flags))
    stale = ["stale-checkpoints"]
    assert set(report.found) == {"shared-pool"} | on(rig, b9222=stale, b9864=stale, b11434=["split-batches"])
    assert not report.not_checked
    if rig.build != "b11434":
        assert report.found["stale-checkpoints"]["measurement"]["logprob_difference"] > 0.1
    if rig.build != "b9222":
        assert report.found["split-batches"]["measurement"]["batches"] >= 12


def test_the_recommended_command_line_for_a_sliding_window_model(rig):
    command = rig.server_command("swa", "-c", 1024, "--slot-save-path", rig.slot_dir)
    before = diagnose("--", *command)
    useless, stale = "restore-useless", "stale-checkpoints"
    by_build = on(rig, b9222=[stale], b9864=[useless, stale], b11434=[useless])
    assert set(before.found) == {"idle-slots-cleared", "shared-pool"} | by_build
    assert "--swa-full" not in str(before)
    after = diagnose("--", *shlex.split(before["recommended"]["command"]))
    assert set(after.found) == {"shared-pool"} | by_build
    assert after.found["shared-pool"]["measurement"]["context_per_slot"] == 1024
    assert diagnose("--", *command, "--swa-full")["recommended"]["flags"] == ["--cache-ram", "0"]


def test_a_projector_and_a_damaged_token(rig):
    projector = write_projector(rig.folder / "projector.gguf")
    report = examine(rig.server("nan", "-c", 1024, "-np", 1, "--mmproj", projector, "--slot-save-path", rig.slot_dir))
    blocks = ["mmproj-blocks-saving"]
    assert set(report.found) == {"single-slot", "non-finite-logits"} | on(rig, b9222=blocks, b9864=blocks)
    assert set(report.not_checked) == (set() if rig.build == "b11434" else NEEDS_SAVING)
    assert report["recommended"]["flags"] == ["-np", "4", "-kvu", "--no-cache-idle-slots"]


def test_non_finite_logits_for_any_text_and_a_save_folder_that_is_gone(rig):
    server = rig.server("dense", "-c", 512, "-np", 1, "--rope-freq-base", "nan", *rig.recommended)
    rig.slot_dir.rmdir()
    result = run_doctor("--upstream", server.url)
    text = " ".join(result.stdout.split())
    assert "overwrites the slots" in result.stderr
    assert "wrong answers non-finite-logits Ordinary text gave non-finite logits in 1 of 1 slots" in text
    assert "slow no-slot-saving" in text
    assert "not checked restore-useless: the server cannot save a slot" in text
    assert "usher run llama-server -m" in text


@pytest.mark.extended
@pytest.mark.parametrize("build", BUILDS)
def test_small_batches_are_not_split_batches(rig, build):
    rig.build = build
    # Without Jinja no build knows where user messages start, so none splits there.
    report = examine(rig.server("dense", "-c", 512, "-np", 1, "-b", 32, "--no-jinja", "--chat-template", "chatml"))
    assert report.passed["split-batches"]["measurement"]["batches"] >= 6


@pytest.mark.extended
def test_a_draft_model_survives(rig):
    draft = ["-md", model_path("dense"), "--spec-type", "draft-simple"]
    report = examine(rig.server("hybrid", "-c", 1024, "-np", 2, *rig.without_ram_cache, *draft))
    assert set(report.not_checked) == {"stale-checkpoints"}


@pytest.mark.extended
async def test_where_rounding_tells_nothing_the_pool_is_filled_or_left_unchecked(rig, monkeypatch):
    async def tells_nothing(_):
        return False

    monkeypatch.setattr(slots, "_neighbour_moves_rounding", tells_nothing)  # as on a GPU that never repeats a sum
    server = rig.server("dense", "-c", 1024, "-np", 2, "-kvu", *rig.recommended)
    async with open_session() as session:
        session.headers["Connection"] = "close"
        examined = await connect(Llama(session, server.url), force=False)
        assert "a slot lost its prompt" in (await slots.shared_pool(examined, Report())).measurement["evidence"]
        monkeypatch.setattr(slots, "_FILL_BUDGET_S", 0)
        with pytest.raises(Inconclusive, match="filling the slots"):
            await slots.shared_pool(examined, Report())
