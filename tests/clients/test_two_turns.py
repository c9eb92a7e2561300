"""Each client, as `usher connect` configures it, has a conversation whose second turn is warm."""

import json
import subprocess
import sys
import time

import pytest

from tests.clients.agents import EVERY_CLIENT

WARM_TURN_TOKENS = 100  # the last answer, the new question and their tags


def ask_anew(agent, prompt):
    result = agent.ask(prompt)
    assert result.exit_code == 0, result
    return result.answer


def ask_running_qwen(agent, prompt):
    """Qwen Code edits the history when it resumes, so its turns come from one process, as a user's do."""
    if agent.process is None:
        agent.launch("--input-format", "stream-json", "--output-format", "stream-json", stdin=subprocess.PIPE)

    def results():
        lines = (agent.home / "stdout").read_text().split("\n")[:-1]
        return [event["result"] for event in map(json.loads, lines) if event["type"] == "result"]

    earlier = len(results())
    message = {"type": "user", "message": {"role": "user", "content": prompt}}
    agent.process.stdin.write(f"{json.dumps(message)}\n".encode())
    agent.process.stdin.flush()
    while len(results()) == earlier:
        assert agent.process.poll() is None
        time.sleep(0.2)
    return results()[-1]


@pytest.mark.parametrize("name", [*EVERY_CLIENT, pytest.param("pi", marks=pytest.mark.clients)])
def test_second_turn_is_warm(name, rig, server, shim, connect):
    proxy = rig.proxy(shim.url)
    agent = connect(name, proxy)
    ask = ask_running_qwen if name == "qwen" else ask_anew

    shown = [ask(agent, "Name a colour.").split()]
    prefilled_cold = server.prefilled()
    shown.append(ask(agent, "Name another.").split())

    print(f"prefilled {prefilled_cold} tokens, then {server.prefilled() - prefilled_cold}")
    assert all(shown)
    assert shown == [call.answer.split() for call in shim.calls if call.body.get("tools")]
    assert server.prefilled() - prefilled_cold < WARM_TURN_TOKENS < prefilled_cold

    requests = proxy.status()["requests"]
    assert {request["client"] for request in requests} == {name}
    first, second = (request for request in requests if request["role"] == "main")
    assert (second["conversation"], second["slot"], second["reason"]) == (first["conversation"], first["slot"], "warm")
    assert not proxy.events("cannot reproduce a prompt")

    titles = [request for request in requests if request["role"] != "main"]
    assert [title["role"] for title in titles] == (["side"] if name == "opencode" else [])
    assert first["slot"] not in [title["slot"] for title in titles]


@pytest.mark.clients
def test_resumed_qwen_starts_from_a_snapshot(rig, server, shim, connect):
    agent = connect("qwen", rig.proxy(shim.url))

    ask_anew(agent, "Name a colour.")
    prefilled_cold = server.prefilled()
    answer = ask_anew(agent, "Name another.")

    print(f"prefilled {prefilled_cold} tokens, then {server.prefilled() - prefilled_cold}")
    assert answer.split() == shim.calls[-1].answer.split()
    assert server.prefilled() - prefilled_cold < prefilled_cold / 5


@pytest.mark.clients
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="aider needs Python 3.12 or older")
def test_aider_is_recognised_by_its_prompt(rig, server, shim, connect):
    proxy = rig.proxy(shim.url)
    agent = connect("aider", proxy)

    ask_anew(agent, "Name a colour.")
    prefilled_cold = server.prefilled()
    shown = ask_anew(agent, "Name another.")

    print(f"prefilled {prefilled_cold} tokens, then {server.prefilled() - prefilled_cold}")
    assert " ".join(shim.calls[-1].answer.split()) in " ".join(shown.split())
    first, second = proxy.status()["requests"]
    assert {(request["client"], request["role"]) for request in (first, second)} == {("aider", "main")}
    assert (second["conversation"], second["slot"]) == (first["conversation"], first["slot"])
