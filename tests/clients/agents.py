"""Runs a real client headless, in an empty home, with the configuration that `usher connect` prints."""

import contextlib
import os
import re
import signal
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.clients.installation import client_path, node_bin
from tests.rig.processes import USHER

# A line of configuration that lifts a time-out, unless it opens a JSON object.
TIMEOUT_SETTING = re.compile(r"^(?!.*\{$).*(timeout|lifetime).*\n", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Usage:
    config_file: str
    first_turn: str
    next_turn: str
    offline: dict[str, str] = field(default_factory=dict)


OPENCODE_EXTRAS = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
CODEX = "exec --skip-git-repo-check -c check_for_update_on_startup=false -c analytics.enabled=false --disable plugins"
USAGES = {
    "opencode": Usage(
        "project/opencode.json",
        "run",
        "run --continue",
        {f"OPENCODE_DISABLE_{extra}": "1" for extra in OPENCODE_EXTRAS} | {"npm_config_offline": "true"},
    ),
    "codex": Usage(".codex/config.toml", CODEX, f"{CODEX} resume --last"),
    "claude": Usage("exports.sh", "-p", "--continue -p"),
    "qwen": Usage(".qwen/settings.json", "-p", "--continue -p", {"QWEN_USAGE_STATISTICS_ENABLED": "0"}),
}
AIDER = "--no-git --no-pretty --no-check-update --no-analytics --no-show-release-notes --restore-chat-history --message"
# These have tests of their own.
OTHER_USAGES = {
    "pi": Usage(".pi/agent/models.json", "-p", "--continue -p", {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"}),
    "aider": Usage("exports.sh", AIDER, AIDER, {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}),
}
EVERY_CLIENT = [
    pytest.param(name, marks=pytest.mark.extended if name == "opencode" else pytest.mark.clients) for name in USAGES
]


@dataclass(frozen=True)
class Result:
    exit_code: int
    answer: str
    messages: str


class Agent:
    def __init__(self, name: str, home: Path, url: str, *connect_flags: str, keeps_own_timeouts: bool = False):
        self.name, self.home, self.usage = name, home, (USAGES | OTHER_USAGES)[name]
        self.program = client_path(name)
        self.process = None
        for folder in ("project", "tmp", Path(self.usage.config_file).parent):
            (home / folder).mkdir(parents=True, exist_ok=True)
        # Nothing is inherited, so that no key or setting of the developer's reaches a client.
        self.env = {"HOME": str(home), "TMPDIR": str(home / "tmp"), "PATH": f"{node_bin()}:/usr/bin:/bin"}
        self.env |= self.usage.offline
        command = [USHER, "connect", name, "--url", url, *connect_flags]
        printed = subprocess.run(command, env=self.env, capture_output=True, text=True, check=False)
        assert printed.returncode == 0, printed.stderr
        config = printed.stdout
        if name == "aider":  # which would otherwise download a list of models
            [metadata] = (line for line in printed.stderr.splitlines() if line.startswith("{"))
            (home / ".aider.model.metadata.json").write_text(metadata)
        (home / self.usage.config_file).write_text(TIMEOUT_SETTING.sub("", config) if keeps_own_timeouts else config)

    def start(self, prompt: str) -> None:
        self.launch(*(self.usage.next_turn if self.process else self.usage.first_turn).split(), prompt)

    def launch(self, *words: str, stdin=subprocess.DEVNULL) -> None:
        command = [self.program, *words]
        if self.usage.config_file.endswith(".sh"):
            command = ["sh", "-c", f'. "$HOME/{self.usage.config_file}" && exec "$@"', "sh", *command]
        with (self.home / "stdout").open("w") as stdout, (self.home / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                command,
                cwd=self.home / "project",
                env=self.env,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    def wait(self, timeout_s: float = 200) -> Result:
        exit_code = self.process.wait(timeout_s)
        return Result(exit_code, *((self.home / name).read_text(errors="replace") for name in ("stdout", "stderr")))

    def ask(self, prompt: str) -> Result:
        self.start(prompt)
        return self.wait()

    def stop(self) -> None:
        """Its children too."""
        if self.process is not None and self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
