"""How each agent is given the settings of `usher connect` for one run, on top of the person's own.

The key is never among the flags, since other users can read those.
"""

import json
import os
import re
import subprocess
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from proxy import system
from proxy.commands.connect import configs
from proxy.commands.connect.target import Target
from proxy.commands.launch.settings import Settings, merged, parsed, private_file

_KEY_VARIABLE = "USHER_API_KEY"
# Each of these would send Claude Code's requests elsewhere, or send a real key along.
_CLAUDE_EMPTIED = ("ANTHROPIC_API_KEY", *(f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")))
# With these words OpenCode 2 either refuses `--standalone` or has been told which server to use.
_OPENCODE_COMMANDS = frozenset(
    ("acp", "debug", "mcp", "pair", "plugin", "serve", "service", "uninstall", "update", "upgrade")
)
_OPENCODE_SERVER_FLAGS = frozenset(("--server", "--standalone"))
# pi knows these only as its first word, and none of them asks a model.
_PI_COMMANDS = frozenset(("auth", "config", "install", "list", "mcp", "remove", "uninstall", "update"))


@dataclass(frozen=True, slots=True)
class Start:
    """The variables to add to the environment, and the flags to put before the person's arguments."""

    variables: dict[str, str]
    flags: Sequence[str] = ()


def _opencode(target: Target, program: Sequence[str], args: Sequence[str]) -> Start:
    """Returns the environment variable and flags that make OpenCode use the proxy for one run.

    OpenCode merges that variable over its configuration files. OpenCode 2 is told to start a background server of its
    own, since its shared one keeps the environment that it was started with.
    """
    variable, config = "OPENCODE_CONFIG_CONTENT", configs.opencode_config(target)
    if own := os.environ.get(variable):
        whole = json.dumps(merged(parsed(own, variable), json.loads(config)))
        # Only the person's own references to variables and files may be expanded.
        config = re.sub(r'\{((?:env|file):[^{}"]*)', lambda ref: ref[0] if ref[0] in own else rf"\u007b{ref[1]}", whole)
    flags = {word.partition("=")[0] for word in args}
    may_share = _OPENCODE_COMMANDS.isdisjoint(args[:1]) and _OPENCODE_SERVER_FLAGS.isdisjoint(flags)
    return Start({variable: config}, ["--standalone"] if may_share and _major_version(program) >= 2 else [])


def _codex(target: Target, _program: Sequence[str], _args: Sequence[str]) -> Start:
    config = tomllib.loads(configs.codex_config(target))
    provider = config["model_providers"]["usher"]
    del provider["http_headers"]
    provider["env_key"] = _KEY_VARIABLE
    return Start({_KEY_VARIABLE: target.key}, [word for setting in _dotted(config) for word in ("-c", setting)])


def _claude(target: Target, _program: Sequence[str], _args: Sequence[str]) -> Start:
    """Returns the environment variables and flags that make Claude Code use the proxy for one run.

    The same variables are also written to a settings file, which the flags name. Without that file, an `env` in the
    user's own settings would override the environment.
    """
    variables = configs.claude_variables(target) | dict.fromkeys(_CLAUDE_EMPTIED, "")
    return Start(variables, ["--settings", str(private_file("claude", target, {"env": variables}))])


def _qwen(target: Target, _program: Sequence[str], _args: Sequence[str]) -> Start:
    """Returns the environment variables that make Qwen Code use the proxy for one run.

    They point it to a copy of the system-wide settings file, written here with the proxy's settings merged in. The
    system-wide file is the only one that overrides the user's own.
    """
    config = json.loads(configs.qwen_config(target))
    variables: dict[str, str] = config.pop("env")
    machines = Path(os.environ.get("QWEN_CODE_SYSTEM_SETTINGS_PATH") or system.qwen_folder() / "settings.json")
    if machines.exists():
        config = merged(parsed(machines.read_text(encoding="utf-8-sig"), str(machines)), config)
    # Qwen Code would look for the machine's defaults beside the stand-in.
    defaults = os.environ.get("QWEN_CODE_SYSTEM_DEFAULTS_PATH") or machines.with_name("system-defaults.json")
    paths = {"SETTINGS": private_file("qwen", target, config), "DEFAULTS": defaults}
    return Start(variables | {f"QWEN_CODE_SYSTEM_{kind}_PATH": str(path) for kind, path in paths.items()})


def _pi(target: Target, _program: Sequence[str], args: Sequence[str]) -> Start:
    """Returns the environment variable and flags that make the pi agent use the proxy for one run.

    The flags load an extension, since that is pi's only source of providers besides the user's `models.json`. Nothing
    is added for pi's subcommands that ask no model.
    """
    if not _PI_COMMANDS.isdisjoint(args[:1]):
        return Start({})
    provider = json.loads(configs.pi_config(target))["providers"]["usher"]
    flags = ["--extension", str(Path(__file__).with_name("usher.mjs")), "--model", f"usher/{target.model}"]
    return Start({"USHER_PI_PROVIDER": json.dumps(provider)}, flags)


@dataclass(frozen=True, slots=True)
class Agent:
    package: str
    prepare: Callable[[Target, Sequence[str], Sequence[str]], Start]


AGENTS = {
    "opencode": Agent("opencode-ai", _opencode),
    "codex": Agent("@openai/codex", _codex),
    "claude": Agent("@anthropic-ai/claude-code", _claude),
    "qwen": Agent("@qwen-code/qwen-code", _qwen),
    "pi": Agent("@earendil-works/pi-coding-agent", _pi),
}


def _major_version(program: Sequence[str]) -> int:
    """Returns the major version that the program prints for `--version`, or 0 if it prints none."""
    printed = subprocess.run([*program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    version = re.search(rb"(\d+)\.\d+\.\d+", printed.stdout)
    return int(version[1]) if version else 0


def _dotted(table: Settings, prefix: str = "") -> Iterator[str]:
    """Flattens a nested table of settings, and yields each value as a TOML line of the form `a.b.c=value`.

    Set one by one in this way, they leave the user's other values in the same table as they are.
    """
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False)}"
