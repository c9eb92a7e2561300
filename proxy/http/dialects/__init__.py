"""The wire formats of the routes that generate text. Replies are read, never translated."""

from proxy.http.dialects.base import Dialect
from proxy.http.dialects.chat import Chat
from proxy.http.dialects.messages import Messages
from proxy.http.dialects.raw import Completion, Infill
from proxy.http.dialects.responses import Responses

BY_PATH: dict[str, Dialect] = {
    **dict.fromkeys(("/v1/chat/completions", "/chat/completions"), Chat()),
    **dict.fromkeys(("/v1/responses", "/responses"), Responses()),
    **dict.fromkeys(("/v1/completions", "/completions", "/completion"), Completion()),
    "/v1/messages": Messages(),
    "/infill": Infill(),
}


def for_errors(path: str) -> Dialect:
    """Returns the API format, such as OpenAI's or Anthropic's, in which the proxy writes its own errors on a path."""
    return BY_PATH.get(path.removesuffix("/count_tokens"), BY_PATH["/v1/chat/completions"])
