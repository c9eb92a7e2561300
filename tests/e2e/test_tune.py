"""`usher tune` on a real server. Other tests' servers run meanwhile, so nothing here asserts a time."""

import asyncio
import json
import signal
import subprocess

import psutil
import pytest

from proxy.commands.tune import ngrams, own_work
from proxy.commands.tune.answers import Answers
from proxy.commands.tune.launcher import Dropped, launch
from proxy.commands.tune.markup import Markup
from proxy.commands.tune.setups import Setup
from proxy.commands.tune.trial import Size, _free_turn, run_trial
from proxy.commands.tune.work import Prompts
from proxy.llama.client import typed
from proxy.llama.replies import Props
from proxy.llama.server_command import ServerCommand
from tests.rig.processes import USHER
from tests.rig.talk import talk, words


def tune(rig, *arguments):
    command = [USHER, "tune", "--slot-dir", rig.slot_dir, "--json", rig.folder / "result.json", *arguments]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def on_server(command, work):
    async def run():
        async with launch(ServerCommand(command)) as llama:
            return await work(llama)

    return asyncio.run(run())


async def gather(llama, folder):
    return await own_work.gather(llama, typed(await llama.get("/props"), Props), 4096, folder)


def test_a_running_server_is_named_and_left_alone(rig):
    server = rig.server("tiny-dense")
    process = tune(rig, *rig.server_command("tiny-dense"))
    assert "a llama-server is running already" in process.communicate()[1] and process.returncode == 1
    assert server.is_healthy() and server.decode_calls() == 0


@pytest.mark.parametrize(
    ("flags", "cause"), [(["-m", "missing.gguf"], "missing.gguf"), (["--models-dir", "."], "it starts a router")]
)
def test_a_command_that_cannot_be_tuned_is_told_why(rig, flags, cause):
    process = tune(rig, "--beside-others", *rig.server_command(None, *flags))
    errors = process.communicate()[1]
    assert cause in errors and "Traceback" not in errors and process.returncode == 1


def test_ctrl_c_gives_the_best_so_far_and_leaves_no_process_and_no_changed_file(rig):
    (log := rig.folder / "mine.log").write_text("mine")
    command = rig.server_command("tiny-mtp", "-c", 2048, "--api-key", "k", "--log-file", log)
    process = tune(rig, "--beside-others", "--minutes", 1, *command)
    next(line for line in process.stderr if "Timing --" in line)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert "the built-in agent workload" in process.communicate()[0] and process.returncode == 0
    assert json.loads((rig.folder / "result.json").read_text())["command"][:3] == command[:3]
    assert not psutil.wait_procs(children, 5)[1] and log.read_text() == "mine"
    assert not [each for each in psutil.process_iter(["cmdline"]) if str(log) in (each.info["cmdline"] or ())]


@pytest.mark.slow
def test_a_tiny_ubatch_is_mended_and_the_printed_command_runs(rig):
    command = rig.server_command("dense", "-c", 2048, "-ub", 1)
    process = tune(rig, "--beside-others", "--minutes", 2, *command)
    printed, result = process.communicate()[0], json.loads((rig.folder / "result.json").read_text())
    assert "--ubatch-size" in result["command"] and result["wait_ratio"] < 1 and result["holds_context"]
    assert printed.splitlines()[-1].split() == result["command"]
    assert (
        on_server(result["command"], lambda llama: llama.get("/props"))["default_generation_settings"]["n_ctx"] == 2048
    )


@pytest.mark.parametrize("model", ["tiny-dense", "tiny-hybrid"])
@pytest.mark.parametrize("kind", [ngrams.SIMPLE, f"{ngrams.SIMPLE} --spec-ngram-simple-size-m 15 -r e", ngrams.MOD])
def test_a_trial_times_a_draft_that_is_accepted_and_one_that_is_rejected(rig, model, kind):
    command = rig.server_command(model, "-c", 4096, "--spec-type", *kind.split())

    async def work(llama):
        _, sample = await gather(llama, rig.slot_dir)
        return await run_trial(llama, Setup.of(ServerCommand(command)), Size(256, 64, 8), [], Prompts(sample))

    trial = on_server(command, work)
    drafts = [step for step in trial.copying if step.drafted]
    assert [step.tokens > step.drafted for step in drafts[:2]] == [True, False]
    assert (trial.long.tokens, trial.deep.prefill.tokens) in ((257, 64), (256, 64))


def test_a_reply_that_ngrams_draft_whole_is_followed_by_steps_without_a_draft(rig):
    sizes = ("--spec-ngram-simple-size-n", 2, "--logit-bias", "1000+50")  # so that the model repeats one token
    command = rig.server_command("tiny-dense", "-c", 4096, "--spec-type", ngrams.SIMPLE, *sizes)

    async def work(llama):
        _, sample = await gather(llama, rig.slot_dir)
        setup = Setup.of(ServerCommand(command))
        return await _free_turn(llama, [*Prompts(sample).take(100), *[1000] * 100], 30, setup)

    assert sum(not step.drafted for step in on_server(command, work).steps) >= 3


@pytest.mark.parametrize(
    ("flags", "drafter"),
    [
        ("--spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 15", ngrams.Ngrams(ngrams.SIMPLE, 6, 15, 6)),
        ("", ngrams.Ngrams(ngrams.MOD, 24, 64, 48)),
    ],
)
def test_the_replay_of_a_drafter_agrees_with_the_server(rig, flags, drafter):
    async def work(llama):
        conversation = (await gather(llama, rig.slot_dir))[1].replies[0][0]
        tokens, accepted = conversation.tokens, 0
        for reply in conversation.replies[:4]:
            grammar = "root ::= " + " ".join(f"<[{token}]>" for token in tokens[reply.start : reply.stop])
            body = {"prompt": tokens[: reply.start], "grammar": grammar, "n_predict": len(reply), "temperature": 0}
            accepted += (await llama.post("/completion", body))["timings"].get("draft_n_accepted", 0)
        return ngrams.total(conversation.drafted(drafter)[:4]), accepted

    counts, accepted = on_server(rig.server_command("tiny-dense", "--spec-type", drafter.kind, *flags.split()), work)
    assert accepted > 100 and counts.tokens - counts.undrafted - counts.drafts == pytest.approx(accepted, rel=0.05)


@pytest.mark.slow
def test_on_real_weights_other_batches_and_kernels_pass_and_other_answers_do_not(rig):
    async def record(llama):
        return await Answers.record(llama, Prompts((await gather(llama, rig.slot_dir))[1]).take(64))

    answers = on_server(rig.server_command("smol-q8", "-c", 2048), record)
    on_server(rig.server_command("smol-q8", "-c", 2048, "-ub", 16, "-fa", "off"), answers.check)
    with pytest.raises(Dropped, match="it changes the answers"):
        on_server(rig.server_command("smol-q8", "-c", 2048, "--rope-freq-scale", 0.5), answers.check)


def test_the_work_is_what_the_proxy_has_recorded_and_saved_for_this_model(rig):
    command = rig.server_command("dense", "-c", 4096, "-np", 1)
    proxy, agent = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *command), talk("agent", 300)
    answers = [agent.say(words(20, turn)).send(proxy, max_tokens=12, ignore_eos=True) for turn in range(20)]
    assert proxy.status()["wait"]["parts"]["replies"] > 0
    proxy.stop()
    work, _ = on_server(command, lambda llama: gather(llama, rig.slot_dir))
    assert work.source.startswith("your last 20 requests, and ") and work.source.endswith("your saved conversations")
    assert [each.depth + each.new_tokens for each in work.requests] == [each.prompt_tokens for each in answers][::-1]
    assert len(work.replies) >= 18 and work.reply_tokens == 240
    other, _ = on_server(rig.server_command("tiny-dense"), lambda llama: gather(llama, rig.slot_dir))
    assert other.source == "the built-in agent workload"


@pytest.mark.parametrize("build", ["b11434"])
@pytest.mark.parametrize("model", ["tiny-qwen", "tiny-gemma", "tiny-glm"])
def test_replies_are_found_under_real_templates(rig, model):
    said = ["The first reply has some words in it.", "And this is the second reply, with others."]

    async def work(llama):
        turns = [({"role": "user", "content": "A question."}, {"role": "assistant", "content": each}) for each in said]
        messages = [*turns[0], *turns[1], {"role": "user", "content": "A question."}]
        tokens = await llama.tokenize(await llama.render({"messages": messages}))
        replies = (await Markup.read(llama)).find_replies(tokens)
        return [await llama.detokenize(tokens[reply.start : reply.stop]) for reply in replies]

    found = on_server(rig.server_command(model), work)
    assert len(found) >= 2 and all(text.endswith(each) for text, each in zip(found, said, strict=False))
    assert not any("question" in text for text in found)
