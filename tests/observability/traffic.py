"""Requests that give the page, the command and the metrics something to show."""

from concurrent.futures import ThreadPoolExecutor

from proxy.commands.bench import workloads
from tests.rig.front import Front, say, text
from tests.rig.play import play_workload
from tests.rig.talk import eventually, talk, words
from tests.rig.templates import template_flags

SWARM_REQUESTS = 18


def play_swarm(proxy):
    """Two main agents, each with a title request and three sub-agents: more than four slots hold."""
    swarm = workloads.swarm(waves=1, turns=2, main_tokens=700, shared_tokens=600)
    with ThreadPoolExecutor(1) as pool:  # Playwright runs an event loop in this thread
        replies = pool.submit(play_workload, swarm, proxy.url).result()
    assert [reply.error for reply in replies] == [None] * SWARM_REQUESTS


def change_system_prompt(proxy, was, now):
    """Two requests. The second misses the cache where `now` has replaced `was`."""
    conversation = talk("clock", session="clock")
    for clock in (was, now):
        conversation.system = f"You are a coding agent. {clock} {words(120, 'rules')}"
        answer = conversation.send(proxy)
        conversation.say("Go on.")
    return answer


def settled_status(proxy):
    def when_idle():
        status = proxy.status()
        return status if all(trace["result"] for trace in status["requests"] + status["chores"]) else None

    return eventually(when_idle)


def lose_time(rig):
    """Asks again for the end of each long tool loop, after the proxy has prepared a user message in its place."""
    flags = " ".join(["-np 1 --cache-ram 0", *map(str, template_flags("Qwen3.5-4B"))])
    front, chat = rig.run(Front(rig, "dense-tags", flags, proxied=True)), [say("user", text(100, "task"))]
    for turn in range(3):
        call = {"id": f"call0000{turn}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        chat.append({"role": "assistant", "content": "", "reasoning_content": text(20, turn), "tool_calls": [call]})
        chat.append({"role": "tool", "tool_call_id": call["id"], "content": text(1500, turn)})
        front.think(list(chat), turn)
        front.pause()
        front.think(chat, turn)
        chat.append(say("user", text(20, "next")))
    return front
