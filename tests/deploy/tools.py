"""The programs that check the deployment files, installed into the cache on first use."""

import asyncio
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from shutil import rmtree

from filelock import FileLock
from rattler import VirtualPackage, install, solve

from proxy.folders import cache_dir

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def output_of(*command, **options) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, f"{command} ended with {done.returncode}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def cached(name: str, make: Callable[[Path], object]) -> Path:
    folder = cache_dir() / "rig" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / ".installed").exists():
            rmtree(folder, ignore_errors=True)
            make(folder)
            (folder / ".installed").touch()
    return folder


def conda_program(package: str, version: str, program: str) -> Path:
    async def make(prefix: Path) -> None:
        records = await solve(["conda-forge"], [f"{package} =={version}"], virtual_packages=VirtualPackage.detect())
        await install(records, prefix, show_progress=False)

    return cached(f"{package}-{version}", lambda prefix: asyncio.run(make(prefix))) / "bin" / program


def python_program(package: str, version: str, program: str) -> Path:
    def make(folder: Path) -> None:
        output_of(sys.executable, "-m", "venv", folder)
        output_of(folder / "bin" / "pip", "install", f"{package}=={version}")

    return cached(f"{package}-{version}", make) / "bin" / program


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
