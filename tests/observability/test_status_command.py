import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from proxy.addresses import free_port
from proxy.cli import main
from tests.observability.traffic import change_system_prompt, settled_status
from tests.rig.talk import eventually, talk

GUIDE = Path(__file__).parents[2] / "docs" / "status.md"


def status(*arguments, **env):
    unset = dict.fromkeys(("USHER_URL", "USHER_API_KEY", "FORCE_COLOR"))
    return CliRunner().invoke(main, ["status", *arguments], env=unset | {"COLUMNS": "200"} | env)


def field_names(value):
    if isinstance(value, dict):
        return set(value) | field_names(list(value.values()))
    return set().union(*map(field_names, value)) if isinstance(value, list) else set()


def test_it_shows_the_proxys_state_and_prompts_as_plain_text(rig):
    server = rig.server("dense", "-np", "1", "-c", "2048", "--alias", "[/bold]")
    proxy = rig.proxy(server, "--show-prompt-text")
    assert "No requests yet" in status(USHER_URL=proxy.url).output

    parent = change_system_prompt(proxy, "[red]a[/red]", "\x1b[2J\x9b\n").conversation
    child = talk("child", 20)
    child.headers = {"user-agent": "opencode", "x-session-id": "child", "x-parent-session-id": "clock"}
    child = child.send(proxy).conversation
    state = settled_status(proxy)
    shown = status("--url", f"{proxy.url}/usher/").output
    reused, prompted = (sum(r[field] for r in state["requests"]) for field in ("reused_tokens", "prompt_tokens"))
    assert f"{100 * reused // prompted}% of {prompted} tokens in the last 3 requests" in shown
    assert re.search(rf"slot 0 +\w+ +#{child} ", shown)
    assert re.search(rf"\n└── #{parent} main.*\n    └── #{child} sub-agent", shown)
    assert f"system-prompt-changed: {state['requests'][1]['miss']['tokens']} tokens" in shown
    for text in ("--slot-save-path", "[/bold]: 2,048 tokens", "[red]a[/red]", r"\x1b[2J\x9b\n"):
        assert text in shown
    assert status("--url", proxy.url, "--last", "1").output.count("answered") == 1
    assert "No request of #99 is on record" in status("--url", proxy.url, "--conversation", "99").output

    as_json = status("--url", proxy.url, "--json").output
    assert json.loads(as_json)["requests"] == state["requests"]
    assert (shown + as_json).replace("\n", "").isprintable()
    assert field_names(state) - set(re.findall(r"`([\w-]+)`", GUIDE.read_text())) == set()

    mistaken = status("--url", server.url)
    assert (mistaken.exit_code, "not llama-server's" in mistaken.output) == (1, True)
    server.kill()
    eventually(lambda: "cannot reach llama-server" in status("--url", proxy.url).output)


@pytest.mark.extended
def test_it_needs_the_servers_key(rig):
    proxy = rig.proxy(rig.server("dense", "-c", "2048", "--api-key", "right"), "--upstream-api-key", "right")
    for arguments, message in (([], "Give it with --api-key"), (["--api-key", "wrong"], "did not accept the key")):
        refused = status("--url", proxy.url, *arguments)
        assert (refused.exit_code, message in refused.output) == (1, True)
    assert "slot 0" in status("--url", proxy.url, USHER_API_KEY="right").output


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [([], 1, "connection refused"), (["--url", "not a url"], 2, "not a URL"), (["--api-key", "a\nb"], 2, "control")],
)
def test_mistakes_are_explained(arguments, code, message):
    result = status(*arguments, USHER_URL=f"127.0.0.1:{free_port()}")
    assert (result.exit_code, message in result.output) == (code, True)


def test_a_refusal_names_the_server_that_could_not_check_the_key(rig):
    up, down = rig.server("tiny-dense", "--api-key", "one"), f"127.0.0.1:{free_port()}"
    proxy = rig.proxy(up, "--upstream", down, "--upstream-api-key", "one")
    assert f"{down} is down, and could not check it" in status("--url", proxy.url, "--api-key", "two").output
