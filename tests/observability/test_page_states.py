"""The page tells the truth in every state. Screenshots are left in each test's temporary folder."""

import re
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date, timedelta

import pytest
from playwright.sync_api import expect

from proxy.addresses import free_port
from proxy.storage.history import FILE_NAME
from tests.observability.traffic import lose_time
from tests.rig.processes import READY, USHER, Proxy
from tests.rig.talk import CHAT, Stream, Talk, eventually, talk, words

pytestmark = pytest.mark.extended
KEY = {"Authorization": "Bearer right"}


@pytest.fixture
def show(page, tmp_path):
    def show(proxy, key=None):
        page.goto(f"{proxy.url}/usher/")
        if key:
            page.get_by_label("API key").fill(key)
            page.get_by_label("API key").press("Enter")
        return page

    yield show
    page.screenshot(path=tmp_path / "page.png", full_page=True)


def newest(page):
    return page.locator("#requests tbody").first


def test_a_plain_chat_shows_no_gain_and_who_is_talking(rig, show):
    _, proxy = rig.pair("dense", "-np", "1", proxy_flags=["--show-prompt-text"])
    chat = Talk(words(300, "s"), {"User-Agent": "opencode"}).say("Mend the parser")
    for _ in range(4):
        chat.send(proxy)
        chat.say("Go on")
    page = show(proxy)
    expect(page.locator("#ledger")).to_contain_text("No gain or loss to speak of in the last 7 days")
    expect(page.locator("#conversations")).to_contain_text(re.compile(r"main · opencodeMend the parser4 turns.* s ago"))


def test_a_cancelled_miss_shows_with_its_next_try_and_a_cause_outlasts_an_eviction(rig, show):
    options = ["--without", "snapshots", "--show-prompt-text"]
    server, proxy = rig.pair("dense", "-np", "1", "--cache-ram", "0", proxy_flags=options)
    agent, page = talk("agent", 300, session="s").say(words(5000, "file")), show(proxy)
    agent.send(proxy)
    agent.system += " Today is Friday."
    with Stream(proxy, agent):
        expect(newest(page).locator(".state.busy")).to_have_text("prefill")
        expect(newest(page).locator(".miss")).to_have_count(0)
    eventually(server.is_idle)
    agent.send(proxy)
    expect(page.locator("#requests tbody")).to_have_count(3)
    expect(newest(page)).to_contain_text(
        re.compile(r"system-prompt-changed 5,0\d\d tokens.*from token 30\d.*Cure: Look")
    )
    expect(newest(page).locator("ins")).to_contain_text("Today is Friday")
    cancelled, again = proxy.status()["requests"][1:]
    assert cancelled["miss"] is None and again["miss"]["seconds"] >= 0.9 * (cancelled["prefill_s"] + again["prefill_s"])
    expect(page.locator("#ledger")).to_contain_text("No gain or loss to speak of")

    Talk("other").say("hi").send(proxy)
    agent.system += " Or Saturday."
    agent.messages[2]["content"] = "short"
    agent.send(proxy)
    expect(page.locator("#requests tbody")).to_have_count(5)
    expect(newest(page)).to_contain_text(re.compile(r"system-prompt-changed.*from token 3[01]\d"))

    for name in "abcdefghijk":
        talk(name, 20).send(proxy)
    page.get_by_label("Misses and errors only").check()
    expect(page.locator("#requests")).to_contain_text("client_left")
    expect(page.locator("#requests")).not_to_contain_text("new-conversation")


def test_thoughts_are_blamed_only_where_there_are_some(rig, show):
    _, proxy = rig.pair("hybrid", "-np", "1", "--cache-ram", "0", proxy_flags=["--without", "work-ahead"])
    page, agent = show(proxy), talk("agent", 200)
    agent.send(proxy)
    agent.use_tool(words(300, 1), thoughts=words(50, 2)).send(proxy)
    Talk("other").say("hi").send(proxy)
    agent.say("thanks").send(proxy)
    expect(newest(page)).to_contain_text(re.compile("thoughts-dropped.*restore.*Cure: "))
    agent.use_tool(words(300, 3)).send(proxy)
    agent.say("thanks again").send(proxy)
    expect(page.locator("#requests tbody")).to_have_count(6)
    expect(newest(page)).not_to_contain_text("thoughts-dropped")


def test_a_conversation_is_resumed_after_a_restart(rig, show):
    server, proxy = rig.pair("hybrid", "-np", "1")
    agent = talk("agent", 3000)
    agent.send(proxy)
    proxy.stop()
    server.stop()
    _, proxy = rig.pair("hybrid", "-np", "1")
    agent.say("next").send(proxy)
    page = show(proxy)
    expect(newest(page)).to_contain_text("resumed")
    expect(newest(page)).not_to_contain_text("new-conversation")
    expect(page.locator("#ledger")).to_contain_text(re.compile(r"\d s gained in the last 7 days.*Restoring snapshots"))


def test_a_server_with_a_key_that_hangs_and_restarts(rig, show):
    server = rig.server("dense", "-np", "1", "--api-key", "right,other")
    proxy = rig.proxy(server, "--upstream-api-key", "right")
    page = show(proxy, "right")
    expect(page.locator("#health")).to_have_text("Live")
    server.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#health")).to_have_text("Server stuck")
    expect(page.locator("#lost")).to_be_hidden()
    server.kill()
    page.get_by_role("button", name="Forget key").click()
    show(proxy, "other")
    expect(page.locator("#lost")).to_contain_text("cannot check the key yet")
    expect(page.get_by_text("The key was not accepted")).to_be_hidden()
    server.start()
    expect(page.locator("#health")).to_have_text("Live")


def test_running_requests_stay_in_sight_until_the_proxy_has_drained(rig, show):
    _, proxy = rig.pair("dense", "-np", "2")
    page = show(proxy)
    for name in "ab":
        talk(name, 900).send(proxy)
    with Stream(proxy, talk("long", 20)), ThreadPoolExecutor() as pool:
        for number in range(11):
            talk(str(number), 10).send(proxy)
        expect(page.locator("#requests .state.busy")).to_have_text(["generate"])
        with Stream(proxy, talk("second", 20)):
            assert min(slot["tokens"] for slot in proxy.station()["slots"]) < 800
            pool.submit(talk("third", 20).send, proxy)
            expect(page.locator("#conversations .state.busy")).to_have_text(["queued", "running", "running"])
            expect(page.locator("#requests .state.busy")).to_have_text(["queued", "generate", "generate"])
            proxy.process.terminate()
            expect(page.locator("#health")).to_have_text("Stopping")


def test_errors_show_the_servers_words_and_a_wrong_base_url(rig, show):
    _, proxy = rig.router({"m": "dense"})
    page = show(proxy)
    assert proxy.post(CHAT, talk("a", 10, model="absent").body()).status_code == 400
    expect(newest(page)).to_contain_text(re.compile("upstream_error · 400.*model not found"))
    assert proxy.post("/v1/v1/messages", {"model": "m"}).status_code == 404
    expect(newest(page)).to_contain_text("Take /v1 off the client's base URL")


@pytest.mark.parametrize(
    ("server_flags", "proxy_flags", "why"),
    [(["--no-slots"], [], "--no-slots"), ([], ["--without", "all"], "--without all")],
)
def test_a_proxy_that_only_relays_says_so_and_still_measures(rig, show, server_flags, proxy_flags, why):
    server = rig.server("dense", *server_flags)
    proxy = rig.proxy(server, *proxy_flags)
    answer = talk("agent", 300).send(proxy, stream=True)
    page = show(proxy)
    expect(page.locator("#health")).to_have_text("Only relaying")
    expect(page.locator("#timeline")).to_contain_text(why)
    expect(page.locator("#wait")).to_contain_text("median–")  # noqa: RUF001
    expect(page.locator("#repeated")).to_contain_text("not measured")
    assert proxy.last_request()["prefilled_tokens"] == server.prefilled() == answer.prompt_tokens


@pytest.mark.parametrize("build", ["b11434"])
def test_a_sleeping_model(rig, show):
    page = show(rig.proxy(rig.server("dense", "--sleep-idle-seconds", "2")))
    expect(page.locator("#health")).to_have_text("Model asleep")


def test_focus_stays_put_and_bars_take_it(rig, show):
    _, proxy = rig.pair("dense", "-np", "1")
    first = talk("first", 100).send(proxy).conversation
    page = show(proxy)
    for count, target in enumerate(
        (page.locator(f"[data-conversation='{first}']"), page.locator(".bar.generate").first), 2
    ):
        target.focus()
        talk(str(count), 100).send(proxy)
        expect(page.locator("#requests tbody")).to_have_count(count)
        expect(target).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#picked .chip")).to_have_text(f"#{first}")
    page.keyboard.press("ArrowRight")
    expect(target).not_to_be_focused()
    expect(page.locator(".bar:focus")).to_have_attribute("tabindex", "0")


def test_the_empty_page_leads_with_how_to_connect_and_hides_the_private_port(rig, show):
    proxy = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *rig.server_command("tiny-dense"))
    page = show(proxy)
    expect(page.locator("main > :visible").first).to_contain_text(f"usher launch opencode --url {proxy.url},")
    expect(page.locator(".lane.slot")).to_have_count(4)
    expect(page.locator("main")).not_to_contain_text(proxy.status()["upstreams"][0]["url"].rpartition(":")[2])
    expect(page.locator("#ledger")).to_contain_text("Nothing on record")


def test_the_hint_has_the_prefix_that_clients_need(rig, show):
    port = free_port()
    command = [USHER, "run", "--slot-dir", rig.slot_dir, *rig.server_command("tiny-dense", "--api-prefix", "/llm")]
    proxy = rig.run(Proxy([*map(str, command), "--port", str(port)], port, rig.folder / "proxy.log", READY))
    expect(show(proxy).locator("#welcome")).to_contain_text(f"--url {proxy.url}/llm,")


def test_a_loss_shows_as_a_loss_and_can_be_looked_up_a_week_and_a_restart_later(rig, show):
    proxy = lose_time(rig)
    page = show(proxy)
    expect(page.locator("#ledger .figure.bad")).to_contain_text("s lost in the last 7 days")
    expect(page.locator("#ledger .resting")).to_contain_text(re.compile("Work ahead has stepped back.*dense.*because"))
    expect(page.locator("#requests")).to_contain_text("The proxy lost them by this move: work-ahead")
    headline = page.locator("#ledger .figure").inner_text()
    proxy.stop()
    with closing(sqlite3.connect(rig.slot_dir / FILE_NAME)) as database, database:
        database.execute("UPDATE days SET day = ?", [str(date.today() - timedelta(7))])
    proxy.start()
    expect(page.locator("#ledger")).to_contain_text("Nothing on record in the last 7 days")
    page.get_by_label("Period").select_option("last-week")
    expect(page.locator("#ledger .figure")).to_have_text(headline.replace("in the last 7 days", "last week"))


def test_a_conversation_beyond_the_recent_requests_can_be_opened(rig, show):
    _, proxy = rig.pair("tiny-dense", "-np", "1")
    old = talk("old", 20, session="old").send(proxy).conversation
    for _ in range(300):
        talk("new", 5, session="new").send(proxy, max_tokens=1)
    page = show(proxy)
    expect(page.locator("#tiles")).to_contain_text("Over the last 300 requests")
    page.locator(f"[data-conversation='{old}']").click()
    expect(page.locator("#requests .chip")).to_have_text([f"#{old}"])

    page.get_by_label("Open #").fill("")
    for number in range(200):
        talk(str(number), 5, session=str(number)).send(proxy, max_tokens=1)
    expect(page.locator(f"[data-conversation='{old}']")).to_have_count(0)
    page.get_by_label("Open #").fill(str(old))
    expect(page.locator("#requests .chip")).to_have_text([f"#{old}"])

    page.get_by_label("Open #").blur()
    proxy.stop()
    proxy.start()
    expect(page.get_by_label("Open #")).to_have_value("")


def test_a_reply_that_is_not_streamed_is_not_called_a_prefill(rig, show):
    server, proxy = rig.pair("dense", "-np", "1")
    page = show(proxy)
    with ThreadPoolExecutor() as pool:
        pool.submit(proxy.post, CHAT, talk("whole", 10).body(max_tokens=20000, ignore_eos=True))
        expect(newest(page).locator(".state.busy")).to_have_text("prefill or reply")
        server.kill()


def test_two_servers_with_keys_both_show_their_slots_and_a_wrong_key_gets_the_form(rig, show):
    first, second = (rig.server("tiny-dense", "-np", "1", "--api-key", "right") for _ in range(2))
    proxy = rig.proxy(first, "--upstream", second.url, health="/usher/health")
    page = show(proxy, "right")
    expect(page.locator(".server h3")).to_contain_text([f"127.0.0.1:{each.port}" for each in (first, second)])
    expect(page.locator("#welcome")).to_contain_text("--api-key KEY")
    proxy.post(CHAT, talk("a", 10).body(), headers=KEY).raise_for_status()
    expect(page.locator("#conversations .state")).to_contain_text(re.compile(r"127.0.0.1:\d+ · slot 0"))
    second.kill()
    expect(page.locator("#timeline .problem b")).to_contain_text(f"127.0.0.1:{second.port}")
    page.get_by_role("button", name="Forget key").click()
    show(proxy, "mistyped")
    refusal = f"not accepted by 127.0.0.1:{first.port}. 127.0.0.1:{second.port} is down"
    expect(page.locator("#unlock")).to_contain_text(refusal)
    expect(page.get_by_label("API key")).to_be_visible()


@pytest.mark.parametrize("build", ["b11434"])
def test_advice_and_cures_fit_the_server(rig, show):
    _, proxy = rig.pair("tiny-gemma", "-c", "16384", "--ctx-checkpoints", "0")
    agents, page = [talk(name, 600) for name in "abcde"], show(proxy)
    for turn in range(2):
        for agent in agents:
            agent.say(words(20, turn)).send(proxy)
    expect(page.locator("#requests tbody")).to_have_count(10)
    expect(page.locator("main")).not_to_contain_text(re.compile("--swa-full|disk"))

    _, proxy = rig.pair("dense", "-np", "1", "-c", "1024", "--context-shift")
    (agent := talk("agent", 800)).send(proxy, max_tokens=300, ignore_eos=True)
    agent.say("go on").send(proxy)
    expect(newest(show(proxy))).to_contain_text(re.compile("context-shifted.*Cure: .*--ctx-size"))
    expect(page.locator("main")).not_to_contain_text(re.compile("checkpoint|-np 4"))
