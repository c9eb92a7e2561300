"""The soak reports nothing on a sound server, and exactly the faults that were planted."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.rig.doctor import Diagnosis, diagnose
from tests.rig.processes import USHER

pytestmark = pytest.mark.slow

CASES = ["rollback", "split-batches", "parallel-slots", "save-restore"]


def behind_planter(rig):
    server = rig.server("hybrid", "-c", 1024, "-np", 2, *rig.recommended)
    return [sys.executable, "-m", "tests.rig.flaky", server.url]


def test_one_planted_fault_in_three_runs(rig):
    report = diagnose("--soak", 3, "--", *behind_planter(rig), env={"PLANT_EVERY": "2"})
    assert (report["soak"]["failures"], report["soak"]["runs"]) == (1, 3)
    assert report["soak"]["failures_by_case"] == dict(zip(CASES, [1, 0, 0, 0], strict=True))
    assert not report.not_checked  # so the rollback and the restore really reused state


@pytest.mark.extended
def test_each_case_catches_its_planted_fault_and_sound_runs_pass(rig):
    report = diagnose("--soak", 8, "--", *behind_planter(rig), env={"PLANT_EVERY": "2"})
    soak = report["soak"]
    assert (soak["failures"], soak["runs"]) == (4, 8)
    assert soak["interval_95"] == pytest.approx([0.157, 0.843], abs=1e-3)
    kinds = ["non-finite", "mismatch", "error", "mismatch"]
    assert [(f["run"], f["case"], f["kind"]) for f in soak["failed"]] == list(
        zip([2, 4, 6, 8], CASES, kinds, strict=True)
    )
    assert "GGML_VK_SERIALIZE_SUBMISSIONS=1" in report.found["flaky-backend"]["fix"]


@pytest.mark.extended
def test_a_setting_that_breaks_a_real_server_is_more_than_chance(rig):
    setting = "LLAMA_ARG_ROPE_FREQ_BASE=nan"
    command = rig.server_command("dense", "-c", 512, "-np", 1)
    report = diagnose("--soak", 4, "--vary", setting, "--", *command, env=dict([setting.split("=")]))
    [varied] = report["vary"]
    assert (report["soak"]["failures"], varied["failures"]) == (0, 4)
    assert varied["p_value"] == pytest.approx(2 / 70)
    assert varied["significant"]
    assert set(report.not_checked) == {"soak-parallel-slots"}


def start_soak(rig):
    """A long soak, and its server, once the runs have begun."""
    command = rig.server_command("dense", "-c", 512, "-np", 1, *rig.recommended)
    doctor = subprocess.Popen(
        [USHER, "doctor", "--json", "--soak", "100", "--", *command],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    snapshot = rig.slot_dir / "usher-doctor.bin"
    while not (snapshot.exists() and snapshot.stat().st_size > 100_000):
        assert doctor.poll() is None
        time.sleep(0.02)
    [server] = psutil.Process(doctor.pid).children()
    return doctor, server


@pytest.mark.extended
def test_a_crash_is_a_failure_and_ends_the_soak(rig):
    doctor, server = start_soak(rig)
    server.kill()
    soak = Diagnosis(doctor.communicate()[0])["soak"]
    assert [(failure["run"], failure["kind"]) for failure in soak["failed"]] == [(soak["runs"], "crash")]
    assert soak["runs"] < 100


@pytest.mark.extended
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_stopped_doctor_stops_its_server(rig, stop):
    doctor, server = start_soak(rig)
    doctor.send_signal(stop)
    doctor.communicate()
    assert doctor.returncode != 0
    assert not server.is_running()


@pytest.mark.extended
@pytest.mark.parametrize("model", ["dense", "hybrid", "swa"])
def test_a_sound_server_with_default_flags_never_fails(rig, model):
    soak = diagnose("--soak", 10, "--", *rig.server_command(model, "-c", 2048))["soak"]
    assert (soak["runs"], soak["failures"]) == (10, 0)
    assert list(soak["failures_by_case"]) == CASES


@pytest.mark.extended
def test_one_run_in_twenty_is_counted_but_forty_runs_cannot_tell_it_from_chance(rig):
    report = diagnose("--soak", 40, "--vary", "PLANT_EVERY=20", "--", *behind_planter(rig))
    [varied] = report["vary"]
    assert (report["soak"]["failures"], varied["failures"], varied["rate"]) == (0, 2, 0.05)
    assert not varied["significant"]
