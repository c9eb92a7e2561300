import re
from pathlib import Path

import pytest

from policies.flags.recommended import as_words, recommended_flags
from policies.flags.settings import ServerSettings

IDLE, SAVE = ["--no-cache-idle-slots"], ["--slot-save-path", "DIR"]
DEPLOY = Path(__file__).parents[2] / "deploy"


def added(words="", variables=None, config="", presets="", **facts):
    return as_words(
        recommended_flags(ServerSettings.read(words.split(), variables or {}, [config], presets), "DIR", **facts)
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, IDLE + SAVE),
        ({"words": "-cram 100"}, IDLE + SAVE),
        ({"words": "--cache_ram 0"}, SAVE),
        ({"words": "--cache-idle-slots"}, SAVE),
        ({"words": "--no-slots"}, []),
        ({"variables": {"LLAMA_ARG_ENDPOINT_SLOTS": "0"}}, []),
        ({"variables": {"LLAMA_ARG_NO_ENDPOINT_SLOTS": ""}, "words": "--slots"}, IDLE + SAVE),
        ({"variables": {"LLAMA_ARG_NO_CACHE_IDLE_SLOTS": "1"}}, SAVE),
        ({"config": "; mine\r\nslot-save-path = /x ; here\r\n"}, IDLE),
        ({"config": "[*]\nLLAMA_ARG_CACHE_IDLE_SLOTS=true"}, SAVE),
        ({"config": "[some-model]\nslot-save-path = /x"}, IDLE + SAVE),
        ({"config": "no-slots = true"}, []),
        ({"presets": "[a]\nc = 1\n[b]\nno-cache-idle-slots = false"}, SAVE),
        ({"offered": {"--slot-save-path"}}, SAVE),
        ({"has_window": True}, IDLE + SAVE),
        ({"words": "--swa-full"}, IDLE + SAVE),
        ({"words": "--swa-full", "has_window": True}, ["--cache-ram", "0", *SAVE]),
        ({"config": "swa-full = on", "has_window": True}, ["--cache-ram", "0", *SAVE]),
        ({"words": "--swa-full -cram 100", "has_window": True}, IDLE + SAVE),
    ],
)
def test_flags_are_added_only_where_the_user_has_set_nothing(given, expected):
    assert added(**given) == expected


def test_settings_are_read_as_the_server_reads_them():
    read = ServerSettings.read
    assert read(["-ub", "64", "--ubatch_size", "1024"], {"LLAMA_ARG_UBATCH": "8"}, ["ub = 4"]).ubatch == 1024
    assert read([], {"LLAMA_ARG_UBATCH": "8"}, ["ub = 4"]).ubatch == 8
    assert read(["-ub", "4096"], {}).ubatch == 2048  # the batch size caps it
    words = ["-t", "4", "--override-kv", "a=int:1", "--override-kv", "b=int:2", "-ctk", "q8_0"]
    assert read(words, {"LLAMA_ARG_ROPE_SCALE": "2"}).state_settings == (
        "--cache-type-k q8_0 --override-kv a=int:1,b=int:2 --rope-scale 2"
    )


@pytest.mark.parametrize("path", ["compose/compose.yaml", "kubernetes/base/statefulset.yaml"])
def test_the_deployments_have_the_recommended_flags(path):
    words = re.findall(r"[^\s,\"]+", (DEPLOY / path).read_text())
    assert " ".join(as_words(recommended_flags(ServerSettings(), "/slots"))) in " ".join(words)
    assert not {"--cache-ram", "--swa-full"} & set(words)
