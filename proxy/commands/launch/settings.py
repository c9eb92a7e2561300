"""Reads, merges and stores the JSON settings of agents."""

import hashlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import click

from proxy.commands.connect.target import Target
from proxy.folders import cache_dir

Settings = dict[str, Any]
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)


def parsed(text: str, source: str) -> Settings:
    """Reads a JSON object, which may have comments, as the agents allow."""
    try:
        settings = json.loads(_STRING_OR_COMMENT.sub(r"\1", text))
    except ValueError as error:
        raise click.ClickException(f"{source} is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise click.ClickException(f"{source} is not a JSON object")
    return settings


def merged(below: Settings, above: Settings) -> Settings:
    shared = (key for key in above if isinstance(above[key], dict) and isinstance(below.get(key), dict))
    return below | above | {key: merged(below[key], above[key]) for key in shared}


def private_file(agent: str, target: Target, settings: Settings) -> Path:
    """Writes a coding agent's settings to a JSON file that only this user can read, and returns the file's path.

    The file is not deleted, since the agent replaces this process. The next launch with the same proxy, model and
    context size overwrites it.
    """
    folder = cache_dir() / "launch"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    name = hashlib.sha256(f"{target.url} {target.model} {target.context_tokens}".encode()).hexdigest()[:12]
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=folder, delete=False) as file:
        json.dump(settings, file, indent=2)
    return Path(file.name).replace(folder / f"{agent}-{name}.json")
