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
        """Forwards the client's request to the server, and returns a summary of the reply or of the failure."""

    @abstractmethod
    async def count(self, connection: Connection) -> int:
        """Counts the tokens of the request's prompt. Raises Refused where the server cannot count them."""

    def answered_so_far(self) -> Answered | None:
        return Answered()

    async def accepts_rendering(self, tokens: Tokens, connection: Connection) -> bool:
        return True

    async def tokens_to_replay(self, connection: Connection, run: int | None) -> Tokens:
        """Returns a prompt with which to test whether the server produced NaN for this request.

        The tokens are the request's prompt and its reply so far, or empty if the prompt cannot be reproduced. If `run`
        says where the reply began to repeat one token, they are only the last few that lead into that repetition.
        """
        return pack()

    def clear_run(self, run: int) -> None:
        return

    def prefill_progressed(self, reused: int, held: int) -> None:
        return

    def prefill_ended(self, result: Prefilled) -> None:
        return
