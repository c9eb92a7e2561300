"""The live page, in headless Chromium. Screenshots are left in each test's temporary folder."""

import re

import pytest
from playwright.sync_api import expect

from proxy.addresses import free_port
from tests.observability.traffic import SWARM_REQUESTS, change_system_prompt, play_swarm, settled_status
from tests.rig.models import model_path
from tests.rig.talk import Stream, talk

pytestmark = pytest.mark.extended
# The lowest contrast of any text against the backgrounds below it, with that text. A canvas blends the colours.
LOWEST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((v) => v / 255)
      .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const below = (node) => (node ? [...below(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  const hasText = (node) => node.checkVisibility() && [...node.childNodes].some((each) => each.data?.trim());
  return [...document.querySelectorAll("body *")].filter(hasText).map((node) => {
    const ratio = luminance([...below(node), getComputedStyle(node).color]) / luminance(below(node));
    return [Math.max(ratio, 1 / ratio), node.outerHTML.slice(0, 200)];
  }).sort((a, b) => a[0] - b[0])[0];
}"""


def ids(locator, attribute="data-id"):
    return {int(value) for value in locator.evaluate_all(f"nodes => nodes.map(n => n.getAttribute('{attribute}'))")}


def style(locator, name):
    return locator.evaluate(f"node => getComputedStyle(node).{name}")


def test_agent_traffic_is_drawn(rig, page, tmp_path):
    _, proxy = rig.pair("hybrid", "-np", "4", proxy_flags=["--show-prompt-text"])
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(f"{proxy.url}/usher")
    expect(page.locator(".lane.slot")).to_have_count(4)

    play_swarm(proxy)
    change_system_prompt(proxy, "It is 09:14.", "It is 09:15.")
    status = settled_status(proxy)
    requests = status["requests"]
    reused, prompted = (sum(request[field] for request in requests) for field in ("reused_tokens", "prompt_tokens"))
    expect(page.locator("#reuse")).to_contain_text(f"{100 * reused // prompted}%{reused:,} of {prompted:,} tokens")
    expect(page.locator(".state.busy")).to_have_count(0)

    for slot, lane in enumerate(page.locator(".lane.slot").all()):
        assert ids(lane.locator(".bar.generate"), "data-request") == {r["id"] for r in requests if r["slot"] == slot}
    for phase in ("queue", "restore", "prefill", "save"):
        expect(page.locator(f".bar.{phase}").first).to_be_visible()
    colours = {
        (r["conversation"], style(page.locator(f".generate[data-request='{r['id']}']"), "backgroundColor"))
        for r in requests
        if r["conversation"] <= 10  # then the hues repeat
    }
    assert len(colours) == len({colour for _, colour in colours}) == 10

    sub_agents = [each for each in status["conversations"] if each["role"] == "sub-agent"]
    assert len(sub_agents) == 6
    for each in sub_agents:
        expect(page.locator(f"li[data-id='{each['parent']}'] li[data-id='{each['id']}']")).to_be_visible()

    expect(page.locator("#ledger")).to_contain_text(re.compile("in the last 7 days.*Restoring snapshots"))
    expect(page.locator("#tiles")).to_contain_text(f"Over the last {len(requests)} requests")
    newest = page.locator("#requests tbody").first
    for text in ("system-prompt-changed", requests[-1]["reason"], " → ".join(requests[-1]["steps"])):
        expect(newest).to_contain_text(text)

    page.locator("body").focus()
    presses = 0
    while page.evaluate("document.activeElement.id") != "trouble":
        page.keyboard.press("Tab")
        assert (presses := presses + 1) <= 8

    backgrounds = set()
    for name, scheme, width in (("narrow", "light", 360), ("dark", "dark", 1280), ("light", "light", 1280)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 900})
        page.screenshot(path=tmp_path / f"{name}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate(LOWEST_CONTRAST)[0] >= 4.5, page.evaluate(LOWEST_CONTRAST)
        backgrounds.add(style(page.locator("body"), "backgroundColor"))
    assert len(backgrounds) == 2

    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#requests tbody")).to_have_count(SWARM_REQUESTS + 2)
    page.get_by_label("Misses and errors only").check()
    assert ids(page.locator("#requests tbody")) == {
        r["id"] for r in requests if r["miss"] and r["miss"]["cause"] != "new-conversation"
    }
    page.get_by_label("Misses and errors only").uncheck()
    chosen = sub_agents[0]["id"]
    page.locator(f"[data-conversation='{chosen}']").click()
    own = {r["id"] for r in requests if r["conversation"] == chosen}
    assert ids(page.locator("#requests tbody")) == own
    assert ids(page.locator(".bar.generate:not(.faded)"), "data-request") == own
    page.locator(f".generate[data-request='{min(own)}']").dispatch_event("click")
    assert ids(page.locator("#picked tbody")) == {min(own)}

    assert {url.removeprefix(proxy.url).partition("?")[0] for url in fetched} == {
        "/usher",
        *(f"/usher/{name}" for name in ("", "page.css", "page.js", "status")),
    }


def test_a_key_is_asked_for_and_markup_stays_text(rig, page):
    server = rig.server("dense", "-np", "1", "--api-key", "right", "--alias", "<u>model</u>")
    proxy = rig.proxy(server, "--show-prompt-text", "--upstream-api-key", "right")
    proxy.headers = {"Authorization": "Bearer right"}
    page.goto(f"{proxy.url}/usher/")
    field = page.get_by_label("API key")
    field.fill("wrong")
    field.press("Enter")
    expect(page.get_by_text("The key was not accepted")).to_be_visible()
    expect(page.locator("main")).to_be_hidden()
    field.fill("right")
    field.press("Enter")
    expect(page.locator("#advice code")).to_contain_text(["--slot-save-path"])

    conversation = talk("keyed", 60)
    conversation.headers = proxy.headers | {"x-session-id": "keyed"}
    rules = conversation.system
    for markup in ("plain", "<img src=x><u>a</u>"):
        conversation.system = f"Show {markup} {rules}"
        conversation.send(proxy)
        conversation.say("Again.")
    page.reload()
    expect(page.locator(".excerpt ins")).to_contain_text("<img src=x><u>a</u>")
    expect(page.locator(".server h3")).to_contain_text("<u>model</u>")
    expect(page.locator("img, u")).to_have_count(0)
    assert page.evaluate("[Object.values(sessionStorage), localStorage.length]") == [["right"], 0]

    page.get_by_role("button", name="Forget key").click()
    expect(field).to_be_visible()
    expect(page.locator("main")).to_be_hidden()
    assert page.evaluate("sessionStorage.length") == 0


def test_several_models_and_what_is_down(rig, page, tmp_path):
    models = tmp_path / "models"
    models.mkdir()
    for name in ("dense", "swa"):
        (models / f"{name}.gguf").symlink_to(model_path(name))
    router = rig.server(None, "--models-dir", models, "-np", "2", "-c", "8192", "--no-cache-idle-slots")
    absent = f"http://127.0.0.1:{free_port()}"
    proxy = rig.proxy(router, "--upstream", absent)
    page.goto(f"{proxy.url}/usher/")
    expect(page.locator("#health")).to_have_text(f"Not ready: {absent.removeprefix('http://')}")
    expect(page.locator("#timeline .problem")).to_contain_text(f"cannot reach llama-server ({absent}")

    try:
        talk("first", 20, model="swa").send(proxy)
        with Stream(proxy, talk("second", 20, model="dense"), max_tokens=4000):
            dense, swa = (
                page.locator(".server", has=page.locator("h3", has_text=re.compile(f"^{name}")))
                for name in ("dense", "swa")
            )
            expect(dense.locator(".state.busy")).to_have_count(1)
        expect(page.locator("#requests .tag.bad")).to_have_text("client_left · 200")
        expect(page.locator("#requests [data-label=Slot]")).to_contain_text([f"127.0.0.1:{router.port}"] * 2)
        for server in (dense, swa):
            expect(server.locator(".lane.slot")).to_have_count(2)
            assert len(ids(server.locator(".bar.generate"), "data-request")) == 1
        page.screenshot(path=tmp_path / "several.png", full_page=True)
        page.get_by_role("button", name="Pause").click()
    finally:
        router.stop()  # given the time, so that it ends its own servers
    expect(page.locator("#health")).to_have_text("Paused")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#health")).to_have_text("Server down")

    proxy.kill()
    expect(page.locator("#lost")).to_contain_text("Cannot reach the proxy")
    expect(page.locator("#requests tbody")).to_have_count(2)
    proxy.health = "/usher/health"
    proxy.start()
    expect(page.locator("#requests")).to_contain_text("No requests yet")
    expect(page.locator("#lost")).to_be_hidden()
