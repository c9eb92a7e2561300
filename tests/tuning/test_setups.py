"""Settings are read from a command as the server reads them, and only the changed ones are rewritten."""

from dataclasses import replace

import pytest

from proxy.commands.tune.ngrams import MOD, SIMPLE, Ngrams
from proxy.commands.tune.options import Machine, Model, Options
from proxy.commands.tune.setups import MTP, Draft, Placement, Setup
from proxy.llama.server_command import Invocation, ServerCommand
from tests.tuning.stand_in import HELP

MODEL = Model(slots=1, context_tokens=8192, layers=40, has_mtp=True, has_window=False)
NGRAMS = Ngrams(SIMPLE, 8, 15, 8)


def options_of(flags, model=MODEL, inner=None, help=HELP):
    command = ServerCommand(["llama-server", *flags.split()], inner)
    command._usage = help
    return Options(command, Machine(8, 16, has_gpu=True), model)


@pytest.mark.parametrize(
    ("flags", "change", "expected"),
    [
        ("-t 1 -ctk q8_0 --temp 0.6", {"threads": 8}, "-ctk q8_0 --temp 0.6 --threads 8"),
        ("-ub 16 -b 16", {"ubatch": 512}, "--ubatch-size 512 --batch-size 512"),
        ("--ubatch_size 16", {"ubatch": 512}, "--ubatch-size 512"),
        ("--spec-default -fa on", {"ngrams": None}, "-fa on"),
        ("-md d.gguf --spec-type draft-simple --spec-draft-n-max 9", {"draft": None}, ""),
        ("--spec-type ngram-mod --spec-type draft-mtp", {"ngrams": None}, "--spec-type draft-mtp"),
        ("-md d.gguf", {"draft": Draft((MTP,), False, 3)}, "--spec-type draft-mtp --spec-draft-n-max 3"),
        ("-ngl 20 -cmoe -ot a=CPU -np 1", {"placement": Placement()}, "-np 1"),
        ("-fa 0", {"flash_attention": "on"}, "--flash-attn on"),
    ],
)
def test_only_the_changed_setting_is_rewritten(flags, change, expected):
    options = options_of(f"-c 8192 {flags}")
    setup = replace(options.original, **change)
    assert " ".join(options.command_for(setup).words) == f"llama-server -c 8192 {expected}".strip()
    assert options.is_possible(setup)


@pytest.mark.parametrize(
    ("flags", "slots", "context"), [("", 4, 8192), ("-np 2", 2, 16384), ("-np 2 -kvu -c 0", 2, 8192)]
)
def test_the_context_that_a_conversation_got_is_pinned(flags, slots, context):
    options = options_of(flags, replace(MODEL, slots=slots))
    assert options.command_for(options.original).words[-2:] == ["--ctx-size", str(context)]


def test_tensor_overrides_stay_as_they_are_when_the_layers_change():
    options = options_of("-c 8192 -ot a=CPU -ngl 30 -ot b=CPU")
    more = options.around(options.original, "placement", 4096)[-1]
    assert " ".join(options.command_for(more).words[3:]) == "-ot a=CPU -ot b=CPU --n-gpu-layers 32"


def test_flags_after_the_servers_name_are_replaced_under_a_program_such_as_taskset():
    inner = Invocation(["llama-server", "--log-file", "mine", "-c", "4"], {})
    command = ServerCommand(["taskset", "-c", "0", *inner.words], inner)
    command._usage = HELP
    edited = command.edited(["--log-file"], {"--ctx-size": "8"})
    assert edited.words == ["taskset", "-c", "0", "llama-server", "--ctx-size", "8"] and not edited.path("--log-file")


def test_speculation_is_parted_into_what_can_be_replayed_and_the_rest():
    setup = options_of("--spec-type draft-mtp --spec-default").original
    assert (setup.draft, setup.ngrams) == (Draft((MTP,), False, 3), Ngrams(MOD, 24, 64, 48))
    setup = options_of("--spec-type ngram-map-k").original
    assert (setup.draft.kinds, setup.ngrams) == (("ngram-map-k",), None)


def test_speculation_that_a_script_or_a_variable_turns_on_cannot_be_turned_off(monkeypatch):
    script = options_of("", inner=Invocation(["llama-server", "--spec-type", MTP, "-t", "2"], {}))
    monkeypatch.setenv("LLAMA_ARG_SPEC_TYPE", MTP)
    for options in (script, options_of("")):
        assert {each.draft.length for each in options.around(options.original, "draft", 4096)} == {2, 4}
    assert Setup.of(script.command_for(replace(script.original, threads=8))).threads == 8


@pytest.mark.parametrize(
    "options",
    [
        options_of("-b 8"),  # the server would end at the first draft
        options_of("-b 32 -np 4", replace(MODEL, slots=4)),
        options_of("-ub 256", replace(MODEL, has_window=True)),  # its batch could not be held to one ubatch
        options_of("-md d.gguf"),  # a named kind would stop the server from reading the draft's own
        options_of("", help="--ctx-size --threads"),
    ],
)
def test_an_unsafe_or_unknown_drafter_is_not_offered(options):
    assert not options.is_possible(replace(options.original, ngrams=NGRAMS))


def test_the_server_gets_to_place_the_weights_before_any_layer_is_counted():
    options = options_of("-ngl 30")
    fitted, more = options.around(options.original, "placement", 4096)
    assert (fitted.describe("placement"), more.describe("placement")) == ("placement by --fit", "--n-gpu-layers 32")
    tighter = options.around(fitted, "placement", 4096)[0]
    assert tighter.describe("placement") == "--fit-target 512"
    assert fitted.needs_no_more_than(tighter) and options.original.needs_no_more_than(more)
    assert not any(a.needs_no_more_than(b) for a, b in ((tighter, fitted), (more, options.original), (fitted, more)))
