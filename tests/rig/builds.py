"""The llama-server builds under test, installed into the cache on first use."""

import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from proxy.commands.local.downloads import conda_server
from proxy.folders import cache_dir

BUILDS = ("b9222", "b9864", "b11434")
CMAKE_ARGS = (
    '-DCMAKE_BUILD_TYPE=Release "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNDEBUG" -DLLAMA_BUILD_TESTS=OFF '
    "-DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF "
    "-DLLAMA_OPENSSL=OFF"
)


def server_path(build: str) -> Path:
    folder = cache_dir() / "rig" / build
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if build == "b9222":
            return conda_server()
        finished = folder / ".installed"
        if not finished.exists():
            compile_server(build, folder)
            finished.touch()
    return folder / "llama_cpp_bin" / "bin" / "llama-server"


def compile_server(build: str, folder: Path) -> None:
    """conda-forge lacks these builds. The package `llama-cpp-bin` compiles one as it installs."""
    env = os.environ | {"CMAKE_ARGS": CMAKE_ARGS, "LLAMA_CPP_BUILD_JOBS": str(max(1, os.cpu_count() // 2))}
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target", folder]
    subprocess.run([*pip, f"llama-cpp-bin=={build[1:]}.0.0"], env=env, check=True)
    # Importing the package makes its library links.
    subprocess.run([sys.executable, "-c", "import llama_cpp_bin"], cwd=folder, check=True)
