"""Runs the real `usher doctor` command."""

import os
import subprocess
from pathlib import Path

import orjson

from tests.rig.processes import USHER


def run_doctor(*args, env=None):
    root = Path(__file__).parents[2]  # where `python -m tests.rig.flaky` is found
    command = [USHER, "doctor", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, cwd=root, env=os.environ | (env or {}), timeout=220)


class Diagnosis(dict):
    """The JSON report, with each list of outcomes also by id."""

    def __init__(self, text):
        super().__init__(orjson.loads(text))
        self.found, self.passed, self.not_checked = (
            {outcome["id"]: outcome for outcome in self[key]} for key in ("findings", "passed", "not_checked")
        )


def diagnose(*args, env=None):
    result = run_doctor("--json", *args, env=env)
    assert result.returncode == 0, result.stderr
    return Diagnosis(result.stdout)
