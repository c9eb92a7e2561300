"""Builds the Dockerfile with buildah, on a Debian base from debootstrap, so that no engine or registry is needed."""

import os
import shutil
import ssl
from pathlib import Path

import orjson

from tests.deploy.tools import ROOT, cached, output_of

_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def _bootstrap(folder: Path) -> None:
    output_of(
        "/usr/sbin/debootstrap", "--variant=minbase", "--include=python3-venv,ca-certificates", "bookworm", folder
    )
    for unused in ("var/cache/apt", "var/lib/apt", "usr/share/doc", "usr/share/locale"):
        shutil.rmtree(folder / unused)


class Image:
    def __init__(self, storage: Path) -> None:
        self.buildah = ["buildah", "--storage-driver=vfs", f"--root={storage}/root", f"--runroot={storage}/run"]
        self._make_base()
        options = ["--isolation=chroot", "--format=docker", "--pull-never", "--build-arg=BASE_IMAGE=localhost/base"]
        output_of(*self.buildah, "build", *options, "--tag=usher", ROOT)
        self.config = orjson.loads(output_of(*self.buildah, "inspect", "--type=image", "usher"))["Docker"]["config"]
        self.container = output_of(*self.buildah, "from", "--pull-never", "localhost/usher").strip()
        self.root = Path(output_of(*self.buildah, "mount", self.container).strip())

    def command(self, words: list[str], env: dict[str, str]) -> list[str]:
        """Like `docker exec`."""
        options = [f"--env={name}={value}" for name, value in env.items()]
        return [*self.buildah, "run", "--isolation=chroot", *options, self.container, "--", *words]

    def service_command(self, env: dict[str, str], slots: Path, models: Path) -> list[str]:
        """Like `docker run --read-only`, which buildah lacks. The entry point is process 1, and the only child."""
        script = """
            mkdir -p "$1$3"
            mount --bind -o ro "$1" "$1"
            mount --bind -o ro "$3" "$1$3"
            mount --bind "$2" "$1/slots"
            mount --rbind /dev "$1/dev"
            mount -t proc proc "$1/proc"
            shift 3
            exec env -i "$@"
        """
        variables = [*self.config["Env"], *(f"{name}={value}" for name, value in env.items())]
        user, group = self.config["User"].split(":")
        enter = ["/usr/sbin/chroot", str(self.root), "setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
        enter += ["--bounding-set=-all", "--no-new-privs", "--pdeathsig=keep"]  # or a new user outlives --kill-child
        isolate = ["unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", script, "sh"]
        return [
            *isolate,
            *map(str, (self.root, slots, models)),
            *variables,
            *enter,
            *self.config["Entrypoint"],
            *self.config["Cmd"],
        ]

    def _make_base(self) -> None:
        base = output_of(*self.buildah, "from", "scratch").strip()
        root = Path(output_of(*self.buildah, "mount", base).strip())
        output_of("cp", "-a", f"{cached('debian-bookworm', _bootstrap)}/.", root)
        # pip in the build must reach the index as the host's pip does.
        shutil.copy(ssl.get_default_verify_paths().cafile or _CERTIFICATES, root / _CERTIFICATES.lstrip("/"))
        index = [f"--env=PIP_INDEX_URL={url}"] if (url := os.environ.get("PIP_INDEX_URL")) else []
        output_of(*self.buildah, "config", f"--env=PIP_CERT={_CERTIFICATES}", *index, base)
        output_of(*self.buildah, "commit", "--rm", base, "base")
