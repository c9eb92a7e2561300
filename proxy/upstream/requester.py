"""The interface through which the driver acts on a client's request."""

from abc import ABC, abstractmethod

from policies.calls import Answered, Failed, Prefilled
from policies.commands import Send
from policies.prompts.tokens import Tokens, pack
from proxy.upstream.connection import Connection


class Client(ABC):
    """A client's request, as the driver uses it. The default methods suit a request without a prompt."""

    connection: Connection | None = None  # set once the request is attached to a server

    @abstractmethod
    async def forward(self, command: Send, connection: Connection) -> Answered | Failed:
        """Sends the client's own request."""

    @abstractmethod
    async def count(self, connection: Connection) -> int:
        """Counts the tokens of the request's prompt. Raises Refused where the server cannot count them."""

    def answered_so_far(self) -> Answered | None:
        return Answered()

    async def accepts_rendering(self, tokens: Tokens, connection: Connection) -> bool:
        return True

    async def tokens_to_replay(self, connection: Connection, run: int | None) -> Tokens:
        """Returns the tokens to replay in a check for NaN, or none if the prompt cannot be reproduced.

        They are the prompt and the reply so far. If `run` says where a run of one token begins in the reply, they are
        only the last few that lead into that run.
        """
        return pack()

    def clear_run(self, run: int) -> None:
        return

    def prefill_progressed(self, reused: int, held: int) -> None:
        return

    def prefill_ended(self, result: Prefilled) -> None:
        return
