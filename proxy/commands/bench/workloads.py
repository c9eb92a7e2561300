"""Seeded agent workloads. Sizes are in tokens, give or take the template's own."""

import random
from collections.abc import Sequence

import orjson

from proxy.commands.bench.script import Beside, InOrder, Step, Together, Turn, Workload
from proxy.commands.bench.voice import TOOL, scripted
from proxy.llama.client import Json

# Each is one token in common vocabularies, so a count of words is a count of tokens.
_WORDS = """
    add all and any array base body break build call case change check class close code copy count data date error
    event field file find first for form from function group header help if image import in index input item key last
    left level line link list load local lock log loop main make map match message method mode model name new next node
    not number object of open option order output page part path point print process query range read request result
    return right root row rule run save search server set size sort source start state step stop string table task test
    text the time to tree type unit update use user value version view when with word work write
""".split()  # noqa: SIM905
_REPLY_TOKENS = 8
_TOOL_TOKENS = 100  # about what one tool and the template's instructions for it take


def fresh_salt() -> str:
    """Returns four random words to open prompts with, so that no earlier run has the same prompts."""
    return " ".join(random.SystemRandom().choices(_WORDS, k=4))


class _Writer:
    """Generates seeded text. A `salt` opens every prompt, so that nothing cached under another salt is of use."""

    def __init__(self, workload: str, seed: int, salt: str) -> None:
        self._random = random.Random(f"{workload} {seed}")
        self._salt = salt

    def words(self, count: int) -> str:
        return " ".join(self._random.choices(_WORDS, k=max(1, count)))

    def opening(self, count: int) -> str:
        return f"{self._salt} {self.words(count)}".lstrip()

    def identifier(self) -> str:
        return f"{self._random.getrandbits(36):09x}"  # Mistral's templates insist on nine characters

    def tool(self, name: str) -> Json:
        parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
        # Salted too: some templates put the tools before the system prompt.
        return {
            "type": "function",
            "function": {"name": name, "description": self.opening(8), "parameters": parameters},
        }

    def session(self, parent: dict[str, str] | None = None) -> dict[str, str]:
        """Returns OpenCode's identity headers for a new session, which is a child of `parent` if that is given."""
        session = f"ses_{self.identifier()}"
        own = {"x-session-id": session, "x-session-affinity": session}
        return own | ({"x-parent-session-id": parent["x-session-id"]} if parent else {})


class _Agent:
    """One conversation. Each method adds messages, and gives the request that the agent would send next."""

    def __init__(self, writer: _Writer, system: str, headers: dict[str, str], tool: Json | None = None) -> None:
        self._writer = writer
        self._headers = headers
        self._tool = tool
        self._messages: list[Json] = [{"role": "system", "content": system}]

    def ask(self, tokens: int, reply_tokens: int = _REPLY_TOKENS) -> Turn:
        if len(self._messages) > 1:
            self._messages.append({"role": "assistant", "content": self._writer.words(reply_tokens)})
        self._messages.append({"role": "user", "content": self._writer.words(tokens)})
        return self._turn()

    def hear_back(self, tokens: int, calls: int = 1) -> Turn:
        """Adds `calls` tool calls and their results to a simulated agent's conversation, and returns its next request.

        Each result has `tokens` tokens. An agent with no tool gets as much text in a user message instead.
        """
        if self._tool is None:
            return self.ask(tokens * calls)
        ids = [self._writer.identifier() for _ in range(calls)]
        name = self._tool["function"]["name"]
        made = [{"id": id_, "type": "function", "function": self._call(name)} for id_ in ids]
        self._messages.append({"role": "assistant", "content": "", "tool_calls": made})
        self._messages += [{"role": "tool", "tool_call_id": id_, "content": self._writer.words(tokens)} for id_ in ids]
        return self._turn()

    def _call(self, name: str) -> Json:
        return {"name": name, "arguments": orjson.dumps({"input": self._writer.words(4)}).decode()}

    def _turn(self) -> Turn:
        body: Json = {"model": "local", "messages": list(self._messages)}
        if self._tool:
            body["tools"] = [self._tool]
        return Turn(body | {"max_tokens": _REPLY_TOKENS, "temperature": 0, "stream": True}, self._headers)


def long_history(
    seed: int = 0, salt: str = "", *, pairs: int = 140, message_tokens: int = 19, follow_ups: int = 0
) -> Workload:
    """Builds a benchmark workload whose first request is a long, uncached history of many short messages.

    That request has about 6,900 tokens, or 2,700 with `message_tokens=4`.
    """
    writer = _Writer("history", seed, salt)
    agent = _Agent(writer, writer.opening(10), writer.session())
    for _ in range(pairs + 1):
        cold = agent.ask(message_tokens, message_tokens)
    turns = [cold, *(agent.ask(4, 4) for _ in range(follow_ups))]
    # Answers of one token, so that every decode call is the prefill's.
    return Workload("history", InOrder([turn.with_options(max_tokens=1) for turn in turns]))


def swarm(
    seed: int = 0,
    salt: str = "",
    *,
    users: int = 2,
    waves: int = 2,
    siblings: int = 3,
    turns: int = 4,
    main_tokens: int = 2000,
    shared_tokens: int = 1500,
    turn_tokens: int = 120,
    headers: bool = True,
    tools: bool = True,
) -> Workload:
    """Builds a benchmark workload of several users, whose main agents start groups of sub-agents and wait for each.

    The users run the same coding agent, and so have the same system prompts.
    """
    writer = _Writer("swarm", seed, salt)
    tool_tokens = _TOOL_TOKENS if tools else 0
    main_system, sub_system = writer.opening(main_tokens - tool_tokens), writer.opening(shared_tokens - tool_tokens)
    title_system = writer.opening(turn_tokens)
    task_tool, read_tool = (writer.tool("task"), writer.tool("read")) if tools else (None, None)

    def sent(session: dict[str, str]) -> dict[str, str]:
        return session if headers else {}

    def sub_agent(parent: dict[str, str]) -> Step:
        agent = _Agent(writer, sub_system, sent(writer.session(parent)), read_tool)
        return InOrder([agent.ask(turn_tokens // 2), *(agent.hear_back(turn_tokens) for _ in range(turns - 1))])

    def user() -> Step:
        session = writer.session()
        title = _Agent(writer, title_system, sent(session)).ask(turn_tokens // 2)
        main = _Agent(writer, main_system, sent(session), task_tool)
        steps: list[Step] = [Together([title, main.ask(turn_tokens // 2)])]
        for _ in range(waves):
            steps.append(Together([sub_agent(session) for _ in range(siblings)]))
            steps.append(main.hear_back(turn_tokens // 2, calls=siblings))
        return InOrder(steps)

    return Workload("swarm", Together([user() for _ in range(users)]))


def crowd(
    seed: int = 0,
    salt: str = "",
    *,
    agents: int = 8,
    turns: int = 4,
    system_tokens: int = 800,
    turn_tokens: int = 80,
) -> Workload:
    """Builds a workload of unrelated agents that all work at once. Give it more agents than the server has slots."""
    writer = _Writer("crowd", seed, salt)
    everyone = [_Agent(writer, writer.opening(system_tokens), writer.session()) for _ in range(agents)]
    return Workload("crowd", Together([InOrder([agent.ask(turn_tokens) for _ in range(turns)]) for agent in everyone]))


def prefill_beside_stream(seed: int = 0, salt: str = "", *, prompt_tokens: int = 6000) -> Workload:
    """Builds a benchmark workload in which a long, uncached prompt arrives while another client is streaming.

    Only the long prompt's time to first token is counted, so that figure is the time of its prefill.
    """
    writer = _Writer("beside", seed, salt)
    stream = _Agent(writer, writer.opening(20), writer.session()).ask(20).with_options(max_tokens=1000, ignore_eos=True)
    long = _Agent(writer, writer.opening(prompt_tokens - 40), writer.session()).ask(20)
    return Workload("beside", Beside(stream, long), min_slots=2)


def restart(seed: int = 0, salt: str = "", *, conversation_tokens: int = 3000, turn_tokens: int = 40) -> Workload:
    """Builds a benchmark workload of two turns of a conversation, a restart of the server, and the next turn.

    Only what follows the restart is measured.
    """
    writer = _Writer("restart", seed, salt)
    agent = _Agent(writer, writer.opening(conversation_tokens - 3 * turn_tokens), writer.session())
    earlier = InOrder([agent.ask(turn_tokens), agent.ask(turn_tokens)])
    return Workload("restart", agent.ask(turn_tokens), before_restart=earlier)


def workday(
    seed: int = 0,
    salt: str = "",
    *,
    user_messages: int = 5,
    tool_steps: int = 3,
    system_tokens: int = 1500,
    result_tokens: int = 250,
    reply_tokens: int = 160,
    pause_s: float = 5.0,
) -> Workload:
    """Builds a workload of one person at one agent, with tool calls, scripted replies and pauses.

    A reply's thoughts take half of `reply_tokens`, and a tool takes a quarter of `pause_s`.
    """
    writer = _Writer("workday", seed, salt)
    headers, turns, half = writer.session(), list[Step](), reply_tokens // 2
    messages: list[Json] = [{"role": "system", "content": writer.opening(system_tokens - _TOOL_TOKENS)}]
    for _ in range(user_messages):
        messages.append({"role": "user", "content": writer.words(40)})
        for step in range(tool_steps + 1):
            tool_input, call_id = writer.words(4) if step < tool_steps else None, writer.identifier()
            reply = scripted(writer.words(half), writer.words(half // 8 if tool_input else half), tool_input, call_id)
            body = {"model": "local", "messages": list(messages), "tools": [TOOL], "temperature": 0, "stream": True}
            waits_s = pause_s / 4 if step else pause_s * bool(turns)
            turns.append(Turn(body | {"max_tokens": 2 * reply_tokens + 100}, headers, reply, waits_s))
            messages.append(reply)
            if tool_input:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": writer.words(result_tokens)})
    return Workload("workday", InOrder(turns))


def tasks(seed: int = 0, *, count: int = 4) -> list[Workload]:
    """Builds the tasks that one person gives to an agent in one conversation, each as a benchmark workload.

    A task is a user message, thoughts with a tool call, the tool's result, and an answer. It runs on any build of the
    server: the tool call is written into the history and not generated, and a grammar makes the server give the answer
    and end it by itself.
    """
    writer = _Writer("tasks", seed, "")
    headers, built = writer.session(), list[Workload]()
    messages: list[Json] = [{"role": "system", "content": writer.opening(300)}]
    options = {"model": "local", "temperature": 0, "stream": True, "max_tokens": _REPLY_TOKENS}
    for _ in range(count):
        messages.append({"role": "user", "content": writer.words(80)})
        asking = Turn(options | {"messages": list(messages)}, headers)
        messages.append(scripted(writer.words(80), "", writer.words(4), call_id := writer.identifier()))
        messages.append({"role": "tool", "tool_call_id": call_id, "content": writer.words(700)})
        answering = Turn(options | {"messages": list(messages), "grammar": 'root ::= "Done."'}, headers)
        built.append(Workload("tasks", InOrder([asking, answering])))
        messages.append({"role": "assistant", "content": "Done."})
    return built


NAMES = ("workday", "swarm", "crowd", "history", "beside", "restart")


def standard(names: Sequence[str], slots: int, seed: int = 0, salt: str = "") -> list[Workload]:
    """Returns the named benchmark workloads at the sizes used in the docs, for a server with this many slots."""
    everything = (
        workday(seed, salt),
        swarm(seed, salt),
        crowd(seed, salt, agents=2 * slots),
        long_history(seed, salt),
        prefill_beside_stream(seed, salt),
        restart(seed, salt),
    )
    return [workload for workload in everything if workload.name in names]
