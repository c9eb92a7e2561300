import pytest
from click.testing import CliRunner

from proxy.commands.doctor.advice import advise
from proxy.commands.doctor.command import doctor
from proxy.commands.doctor.report import Finding, Passed, Report

PROPS = {"total_slots": 2, "default_generation_settings": {"n_ctx": 4096}, "model_path": "my model.gguf"}


def report(found=(), passed=()):
    return Report([Finding(name, "slow", "", "", {}) for name in found], [Passed(name, "") for name in passed])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--soak 0", "not in the range"),
        ("--soak 5 --vary A=1", "needs the server's command"),
        ("--soak 5 --vary A -- server", "not NAME=VALUE"),
        ("--vary A=1 -- server", "go with --soak"),
        ("--log - --soak 5", "--log reads a file"),
        ("--ubatch 512", "goes with --log"),
        ("--upstream 127.0.0.1:1 -- server", "either --upstream or"),
        ("--upstream ftp://127.0.0.1", "is not a URL"),
        ("http://127.0.0.1:1", "goes after --upstream"),
    ],
)
def test_mistakes_are_named(args, message):
    result = CliRunner().invoke(doctor, args)
    assert result.exit_code == 2
    assert message in result.stderr


def test_advice_overrides_nothing_that_the_user_set_and_hides_keys(tmp_path):
    (server := tmp_path / "llama-server").write_text("#!/bin/sh\necho --no-cache-idle-slots --slot-save-path")
    server.chmod(0o700)
    command = [str(server), "--parallel", "1", "--cache-idle-slots", "--api-key", "secret"]
    advice = advise(report(["single-slot"], ["mmproj-blocks-saving"]), PROPS, command)
    assert advice.command == f"{server} --parallel 1 --cache-idle-slots --api-key KEY --slot-save-path usher-slots"


def test_advice_keeps_a_divided_context():
    advice = advise(report([], ["shared-pool", "no-slot-saving"]), PROPS, [])
    assert advice.command == "llama-server -m 'my model.gguf' -c 8192 -np 2 --slot-save-path DIR --no-cache-idle-slots"
