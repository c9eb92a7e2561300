"""After a tool loop with thoughts, a real client's next message waits only for itself."""

import pytest

from proxy.commands.bench.voice import scripted
from tests.rig.speaker import Speaker
from tests.rig.talk import words
from tests.rig.tap import Tap
from tests.rig.workday import pause, speaking_server

READ_TOOLS = {"opencode": ("read", "filePath"), "claude": ("Read", "file_path")}


@pytest.mark.parametrize("build", ["b11434"])
@pytest.mark.parametrize(
    "name", [pytest.param("opencode", marks=pytest.mark.extended), pytest.param("claude", marks=pytest.mark.clients)]
)
def test_the_next_user_message(name, rig, connect):
    server, voice = speaking_server(rig, "hybrid", "Qwen-Qwen3-0.6B", "-np", 1, "-c", 65536)
    (tool, parameter), files = READ_TOOLS[name], []

    def fields(body):
        path = str(files.pop()) if files and body.get("tools") else None
        said = voice.saying(scripted(words(100, len(files)), "I have read them", path))
        message = said["reasoning_budget_message"].replace('"read"', f'"{tool}"').replace('"input"', f'"{parameter}"')
        return said | {"reasoning_budget_message": message}

    with Tap(server) as tap:
        tap.hook = Speaker(server, fields)
        proxy = rig.proxy(tap, "--slot-dir", rig.slot_dir)
        agent = connect(name, proxy)
        for turn in range(2):
            files += (agent.home / "project" / f"{turn}{number}.txt" for number in range(2))
            for path in files:
                path.write_text(words(300, path.name))
            result = agent.ask(f"Read the files of round {turn}.")
            assert (result.exit_code, files) == (0, []), result
            pause(proxy)
        turns = [each for each in proxy.status()["requests"] if each["role"] == "main"]
    print([(each["prefilled_tokens"], each["ahead_used_tokens"]) for each in turns])
    assert len(turns) == 6 and not proxy.events("cannot reproduce a prompt")
    assert turns[3]["prefilled_tokens"] < 200 < 600 < turns[3]["ahead_used_tokens"]
