"""conda-forge's build of llama-server. Needs the `demo` extra."""

import asyncio
from pathlib import Path

from proxy.folders import cache_dir

CONDA_BUILD = 9222


def conda_server() -> Path:
    """Returns the path of conda-forge's llama-server, which is installed on first use."""
    prefix = cache_dir() / f"llama.cpp-b{CONDA_BUILD}"
    finished = prefix / ".installed"
    if not finished.exists():
        asyncio.run(_install(prefix))
        finished.touch()
    return prefix / "bin" / "llama-server"


async def _install(prefix: Path) -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(["conda-forge"], [f"llama.cpp =={CONDA_BUILD}"], virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)
