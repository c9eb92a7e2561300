"""No client gives up or sends again while it waits for a slot or a prefill.

With their own settings, OpenCode, Codex, Claude Code and pi give up on a silent stream after 300 s, Qwen Code after
240 s, and aider after 600 s. Pings extend Claude Code's limit only to 600 s, and Qwen Code ends any stream after 15
minutes. Codex and Qwen Code do not count an SSE comment as a sign of life, so they need events.
"""

import time
from collections import Counter

import pytest

from tests.clients.agents import USAGES

WAIT_S = 11 * 60  # the longest of the clients' own time-outs is ten minutes
START_S = 120


@pytest.mark.clients
@pytest.mark.timeout(WAIT_S + 900)
def test_clients_wait_eleven_minutes(rig, shim, connect):
    proxy = rig.proxy(shim.url, "--stall-timeout", 2 * WAIT_S)
    agents = [connect(name, proxy) for name in USAGES]
    # These have only the keep-alives to hold them. Claude Code heeds those for no more than ten minutes.
    agents += [connect(name, proxy, keeps_own_timeouts=True) for name in USAGES if name != "claude"]

    def turns():
        return [request for request in proxy.status()["requests"] if request["role"] == "main"]

    shim.is_holding = True
    for number, agent in enumerate(agents):
        agent.start(f"Name colour number {number}.")
    deadline = time.monotonic() + START_S
    while len(turns()) < len(agents):
        assert time.monotonic() < deadline
        time.sleep(1)
    time.sleep(WAIT_S)
    assert {turn["slot"] is None for turn in turns()} == {True, False}, "some queue, and some are in their prefill"
    assert not shim.calls
    shim.is_holding = False

    for number, agent in enumerate(agents):
        result = agent.wait(600)
        [call] = [call for call in shim.calls if call.body.get("tools") and f"number {number}." in str(call.body)]
        assert (result.exit_code, result.answer.split()) == (0, call.answer.split()), agent.name
    assert Counter(turn["client"] for turn in turns()) == Counter(agent.name for agent in agents)
    assert {request["result"] for request in proxy.status()["requests"] if request["role"] != "side"} == {"answered"}
