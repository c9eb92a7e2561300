"""Rewrites a list of messages so that only its first is a system message, which is all that some templates take.

The three dialects spell a message differently, but no two spellings collide, so the same functions serve them all.
"""

from policies.prompts.fingerprint import SYSTEM_ROLES, Json

_GAP = "\n\n"
_TOOL_OUTPUT, _TOOL_RESULT = "function_call_output", "tool_result"  # of Responses, and of Messages


def merged(messages: list[Json], text_type: str = "text") -> list[Json]:
    """Returns a chat's messages with each system or developer message but the opening one joined to a neighbour.

    The text is appended to the message before it. After an assistant's reply it joins the next message instead, or else
    becomes a user message. No user message is added between tool calls and their results, since a thinking template
    would then drop that turn's thoughts. `text_type` is the type of a content part that holds text. A malformed message
    raises TypeError, KeyError or AttributeError.
    """
    result: list[Json] = []
    is_stand_in = False  # the last message is a system message that has become a user's
    for message in messages:
        if result and message.get("role") in SYSTEM_ROLES:
            if _takes_text(result[-1]):
                result[-1] = _followed_by(result[-1], _text(message), text_type)
            else:
                result.append(message | {"role": "user"})
                is_stand_in = True
            continue
        if is_stand_in and _is_result(message):
            message = _followed_by(message, _text(result.pop()), text_type)
        elif is_stand_in and message.get("role") == "user":
            message = _preceded_by(message, _text(result.pop()), text_type)
        result.append(message)
        is_stand_in = False
    return result


def merged_into(body: Json, prompt_field: str, messages_field: str, text_type: str = "text") -> Json:
    """Returns a request body with the system messages in its message list joined to the messages next to them.

    It is for APIs whose system prompt has a field of its own, `prompt_field`. That prompt counts as the first message.
    """
    if prompt_field not in body:
        return body | {messages_field: merged(body[messages_field], text_type)}
    first, *rest = merged([{"role": "system", "content": body[prompt_field] or ""}, *body[messages_field]], text_type)
    return body | {prompt_field: first["content"], messages_field: rest}


def _takes_text(message: Json) -> bool:
    return message.get("role") in (*SYSTEM_ROLES, "user") or _is_result(message)


def _is_result(message: Json) -> bool:
    parts = content if isinstance(content := message.get("content"), list) else ()
    kinds = {message.get("type"), *(part.get("type") for part in parts)}
    return message.get("role") == "tool" or not kinds.isdisjoint((_TOOL_OUTPUT, _TOOL_RESULT))


def _text(message: Json) -> str:
    content = message["content"] or ""
    return content if isinstance(content, str) else _GAP.join(part["text"] for part in content if "text" in part)


def _followed_by(message: Json, text: str, text_type: str) -> Json:
    """Returns the message with `text` appended.

    The message's last text is lengthened, so that a string and a list of one part give the same prompt.
    """
    field = "output" if message.get("type") == _TOOL_OUTPUT else "content"
    content = message.get(field) or ""
    if isinstance(content, str):
        return message | {field: content + _GAP + text}
    parts = list(content)
    # The server renders a message's tool results after its other parts.
    if results := [index for index, part in enumerate(parts) if part.get("type") == _TOOL_RESULT]:
        parts[results[-1]] = _followed_by(parts[results[-1]], text, text_type)
    elif "text" in parts[-1]:
        parts[-1] = parts[-1] | {"text": parts[-1]["text"] + _GAP + text}
    else:
        parts.append({"type": text_type, "text": text})
    return message | {field: parts}


def _preceded_by(message: Json, text: str, text_type: str) -> Json:
    content = message["content"] or ""
    if isinstance(content, str):
        return message | {"content": text + _GAP + content}
    if "text" in content[0]:
        return message | {"content": [content[0] | {"text": text + _GAP + content[0]["text"]}, *content[1:]]}
    return message | {"content": [{"type": text_type, "text": text}, *content]}
