"""What the proxy makes of a server's command before it starts that."""

import shutil
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from proxy import system
from proxy.commands.serve.command import run, serve
from proxy.llama.model_files import loaded_files
from proxy.llama.server_command import Invocation, ServerCommand, spelled_for_server
from proxy.llama.wrappers import is_wrapper, look_inside


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return str(path)


@pytest.fixture
def llama(tmp_path, monkeypatch):
    """Gives a real program named `llama`, whose `serve` lists its flags or else never listens, as in a download."""
    monkeypatch.chdir(tmp_path)
    script(tmp_path / "serve", 'case "$*" in --help) echo --slot-save-path;; --version) sleep .3;; *) sleep 20;; esac')
    return str(shutil.copy("/bin/sh", tmp_path / "llama"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("llama serve -hf some/model", False),
        ("llama.exe server", False),
        ("llama-server", False),
        ("llama cli", True),
        ("llama", True),
        ("llama.bat serve", True),
        ("nice llama serve", True),
    ],
)
def test_only_the_servers_own_program_is_no_wrapper(line, expected):
    assert is_wrapper(line.split()) is expected


def test_the_flags_are_asked_of_the_subcommand_alone(llama):
    assert ServerCommand([llama, "serve", "--version"]).offered_flags == {"--slot-save-path"}


def test_mistakes_around_llama_serve_are_explained(llama):
    assert "option of the proxy" in CliRunner().invoke(run, [llama, "serve", "--without", "pacing"]).output
    assert "needs -- before it" in CliRunner().invoke(serve, [llama, "serve", "--hf-repo", "some/model"]).output


def test_a_scripts_trial_run_does_not_wait_for_a_download(llama, tmp_path):
    start = script(tmp_path / "start.sh", f'{llama} serve --version\nLLAMA_ARG_UBATCH=64 {llama} serve -hf a/b "$@"')
    began = time.monotonic()
    inner = look_inside([start])
    assert time.monotonic() - began < 10
    assert (inner.words, inner.environment["LLAMA_ARG_UBATCH"]) == ([llama, "serve", "-hf", "a/b"], "64")


def test_the_projector_that_a_preset_downloads_is_found(tmp_path):
    (projector := tmp_path / "mmproj-model-f16.gguf").touch()
    invocation = Invocation(["llama-server", "--vision-gemma-4b-default"], {}, tmp_path)
    assert projector in loaded_files("model.gguf", [], invocation, has_projector=True)


@pytest.mark.parametrize(
    ("user", "short", "working_folder", "expected"),
    [
        ("ann", "ANN", "/", "/users/ann/slots"),
        ("jörg", "JRG~1", "/users/jörg", "/users/JRG~1/slots"),
        ("jörg", "jörg", "/users/jörg/models", "../slots"),
        ("jörg", "jörg", "/models", None),
    ],
)
def test_on_windows_a_folder_gets_a_name_in_ascii(monkeypatch, user, short, working_folder, expected):
    folder = Path("/users", user, "slots")
    assert spelled_for_server(folder, Path(working_folder)) == str(folder)
    monkeypatch.setattr(system, "SERVER_NEEDS_ASCII_FOLDERS", True)
    monkeypatch.setattr(system, "short_path", lambda path: Path(str(path).replace(user, short)))
    assert spelled_for_server(folder, Path(working_folder)) == expected


def test_a_flags_default_is_not_that_of_a_longer_flag(tmp_path):
    usage = r"echo '--threads-batch N (default: 8)'; echo '--threads N (default: 4)'"
    assert ServerCommand([script(tmp_path / "llama-server", usage)]).default_of("--threads") == 4
