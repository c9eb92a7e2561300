"""Runs the server command given after `--`, on a private loopback port."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from proxy.commands.doctor.report import DoctorError
from proxy.commands.local.service import Service, ServiceError
from proxy.llama.server_command import PrivateAddress, spelled_for_server


@contextmanager
def launched(command: Sequence[str], env: Mapping[str, str], *, with_saving: bool) -> Iterator[str]:
    """Starts the server, and yields its URL. The server is stopped on the way out, also after Ctrl-C or SIGTERM."""
    with tempfile.TemporaryDirectory(prefix="usher-doctor-") as folder:
        address = PrivateAddress()
        flags = address.words
        if with_saving and "--slot-save-path" not in command and (name := spelled_for_server(Path(folder))):
            flags += ["--slot-save-path", name + os.sep]
        server = Service([*command, *flags], address.port, Path(folder, "server.log"), env=address.environment(env))
        handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            try:
                server.start()
            except OSError as error:
                raise DoctorError(f"Cannot run {command[0]}: {error.strerror}.") from None
            except ServiceError as error:
                raise DoctorError(str(error)) from None
            yield server.url
        finally:
            server.stop(timeout_s=15)
            signal.signal(signal.SIGTERM, handler)
