"""Other proxies, each set up to stand in front of one llama-server."""

import os
import shutil
import subprocess
import venv
from collections.abc import Callable
from pathlib import Path

from proxy.addresses import free_port
from proxy.commands.bench.meter import BenchError
from proxy.commands.local.service import Service
from proxy.folders import cache_dir

Front = Callable[[str, Path], Service]  # from the server's URL and a scratch folder
REQUIREMENTS = {"vllm-router": "vllm-router==0.1.17", "hearth": "hearth-llm==0.1.1"}

# Bodies stay in memory and replies are not buffered, as anyone would set it up for streams.
_NGINX_CONFIG = """
daemon off;
master_process off;
pid {folder}/nginx.pid;
events {{ worker_connections 1024; }}
http {{
  access_log off;
  client_max_body_size 16m;
  client_body_buffer_size 16m;
  {temp_paths}
  server {{
    listen 127.0.0.1:{port};
    location / {{
      proxy_pass {upstream};
      proxy_http_version 1.1;
      proxy_buffering off;
      proxy_read_timeout 1h;
    }}
  }}
}}
"""


def program(name: str) -> str:
    """The system's nginx, or a Python peer in an environment of its own, which is made on first use."""
    if name == "nginx":
        if not (found := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
            raise BenchError("this benchmark needs nginx: apt-get install nginx")
        return found
    environment = cache_dir() / "peers" / REQUIREMENTS[name].replace("==", "-")
    if not (finished := environment / ".installed").exists():
        venv.create(environment, clear=True, with_pip=True)
        subprocess.run([environment / "bin" / "pip", "install", "--quiet", REQUIREMENTS[name]], check=True)
        finished.touch()
    return str(environment / "bin" / name)


def nginx(upstream: str, folder: Path) -> Service:
    port, config = free_port(), folder / "nginx.conf"
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")  # by default they are in folders that only root owns
    temp_paths = " ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    config.write_text(_NGINX_CONFIG.format(folder=folder, port=port, upstream=upstream, temp_paths=temp_paths))
    return Service([program("nginx"), "-e", "stderr", "-c", str(config)], port, folder / "nginx.log")


def vllm_router(upstream: str, folder: Path) -> Service:
    port = free_port()
    command = [program("vllm-router"), "--host", "127.0.0.1", "--port", str(port), "--worker-urls", upstream]
    command += ["--policy", "cache_aware", "--disable-retries"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    return Service(command, port, folder / "vllm-router.log", env=os.environ | {"HF_HUB_OFFLINE": "1"})


def hearth(upstream: str, folder: Path) -> Service:
    """The server needs `-np 1`, and `folder` as its `--slot-save-path`."""
    port = free_port()
    command = [program("hearth"), "serve", "--upstream", upstream, "--port", str(port), "--cache-dir", str(folder)]
    return Service(command, port, folder / "hearth.log")
