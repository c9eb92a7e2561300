"""Finds out whether a server's chat template refuses a request only because of its later system messages."""

from collections.abc import Callable

from cachetools import LRUCache

from policies.prompts.fingerprint import SYSTEM_ROLES, Json, system_count
from proxy.llama.client import Llama, Refused

_MAX_LAYOUTS = 256
_TEMPLATE_STATUSES = (400, 500)  # any other comes from a server that is loading or busy, or from a gateway
# For each system message but the first: the role before it, its own, and whether it is one of the leading ones.
Layout = frozenset[tuple[str, str, bool]]


def layout_of(chat: Json) -> Layout:
    """Returns the places at which a chat has a system message after its first message, which is none for most chats.

    Each place is the role before it, its own role, and whether it is among the chat's opening system messages.
    """
    roles = [str(message["role"]) for message in chat["messages"]]
    leading = system_count(chat["messages"])
    return frozenset((roles[i - 1], roles[i], i < leading) for i in range(1, len(roles)) if roles[i] in SYSTEM_ROLES)


class TemplateCheck:
    def __init__(self, llama: Callable[[], Llama]) -> None:
        self._llama = llama
        self._needs_merging = LRUCache[Layout, bool](_MAX_LAYOUTS)

    def takes(self, layout: Layout) -> bool:
        """Tells whether the chat template is known to accept a chat whose system messages are placed as in `layout`.

        It goes by earlier results and does not ask the server, so that later chats are not kept waiting for a check.
        """
        return self._needs_merging.get(layout) is False

    async def needs_merging(self, chat: Json, merged: Json) -> bool:
        """Asks the server whether its chat template refuses `chat` but accepts it with its system messages merged.

        The merged form is not tried again if that of a similar chat was accepted. Raises ServerError if the server
        cannot tell now.
        """
        layout = layout_of(chat)
        if await self._renders(chat):
            self._needs_merging.setdefault(layout, False)
            return False
        if not self._needs_merging.get(layout) and not await self._renders(merged):
            return False
        self._needs_merging[layout] = True
        return True

    async def _renders(self, chat: Json) -> bool:
        try:
            await self._llama().render(chat | {"messages": [_as_text(message) for message in chat["messages"]]})
        except Refused as refusal:
            if refusal.status not in _TEMPLATE_STATUSES:
                raise
            return False
        return True


def _as_text(message: Json) -> Json:
    """Returns the message without its pictures, which the server would download and decode only to render it."""
    content = message.get("content")
    return message | {"content": [part for part in content if "text" in part]} if isinstance(content, list) else message
