import pytest

from policies.prompts.echo import Echo, learn, next_history

PERMANENT = "<system-reminder>Read the project's notes first.</system-reminder>"
ANSWER = {"role": "assistant", "content": " Done\n", "reasoning_content": "Hm."}
CALL = ANSWER | {"tool_calls": [{"id": "1", "function": {"name": "read", "arguments": '{"b":1, "a":"é"}'}}]}


def user(content):
    return {"role": "user", "content": content}


def with_arguments(text):
    return CALL | {"tool_calls": [{"id": "1", "function": {"name": "read", "arguments": text}}]}


@pytest.mark.parametrize(
    ("reply", "echoed"),
    [
        (ANSWER, ANSWER),
        (ANSWER, {"role": "assistant", "content": "Done"}),
        (CALL, with_arguments('{"b":1,"a":"é"}')),
        (CALL, with_arguments('{"b": 1, "a": "\\u00e9"}')),
        (CALL, with_arguments('{"a":"é","b":1}')),
    ],
)
def test_one_exchange_shows_how_a_reply_comes_back(reply, echoed):
    echo = learn(Echo(), [user("a")], reply, [user("a"), echoed, user("b")], was_stopped=False)
    assert next_history(echo, [user("c")], reply) == [user("c"), echoed]


def test_a_stopped_reply_may_not_come_back_and_a_retry_teaches_nothing():
    echo = learn(Echo(), [user("a")], ANSWER, [user("a"), user("b")], was_stopped=True)
    assert next_history(echo, [user("c")], ANSWER) == [user("c")]
    assert learn(Echo(), [user("a")], ANSWER, [user("a")], was_stopped=False) == Echo()


@pytest.mark.parametrize("join", ["".join, lambda texts: [{"type": "text", "text": text} for text in texts]])
def test_a_reminder_that_varies_goes_and_one_that_stays_is_kept(join):
    echo, history = Echo(), []
    for turn in range(3):
        said, moving = [PERMANENT, f"task {turn}"], f"<system-reminder>The time is {turn}.</system-reminder>"
        before, history = [*history, user(join([*said, moving]))], [*history, user(join(said)), ANSWER]
        assert (next_history(echo, before, ANSWER) == history) is (turn == 2)
        echo = learn(echo, before, ANSWER, [*history, user("next")], was_stopped=False)


def test_a_trimmed_line_end_is_no_reminder():
    echo = learn(Echo(), [user("a\n")], ANSWER, [user("a"), ANSWER, user("b")], was_stopped=False)
    assert next_history(echo, [user("one\ntwo")], ANSWER)[0] == user("one\ntwo")
