"""What each cause of a cache miss means, and what cures it."""

from policies.views import Cause

_TEXTS = {
    Cause.NEW_CONVERSATION: (
        "The proxy had not seen this conversation before.",
        "None is needed. If every turn is new, the client changes the start of its prompt each time.",
    ),
    Cause.EVICTED: (
        "Its slot went to another conversation, and neither the RAM cache nor a snapshot held it.",
        "Raise the server's --cache-ram or the proxy's --slot-dir-size. If snapshots are off, the page says why.",
    ),
    Cause.SYSTEM_CHANGED: (
        "The system prompt or the reasoning effort differs from the last turn's, so all after it was computed again.",
        "Look for a time or a file list in it, and turn that off in the client. --show-prompt-text shows the words.",
    ),
    Cause.TOOLS_CHANGED: (
        "A tool was added, removed or reworded, and tools come first in a prompt.",
        "Connect MCP servers before the first turn, and switch the agent's mode less often.",
    ),
    Cause.TOOLS_REORDERED: (
        "The same tools came in another order.",
        "Have the client sort them, or connect its MCP servers one at a time.",
    ),
    Cause.MESSAGE_EDITED: (
        "An earlier message was changed or removed.",
        "None is needed after an undo or a compaction. If it recurs, turn off the client's pruning of tool results.",
    ),
    Cause.THOUGHTS_DROPPED: (
        "The chat template removes earlier thoughts when a new user message comes, and the pause did not cover that.",
        "Leave work-ahead on, or give the server a --chat-template-file that keeps thoughts.",
    ),
    Cause.HISTORY_REWRITTEN: (
        "The messages are the same, but the chat template wrote earlier ones differently, or it holds the date.",
        "--show-prompt-text shows the words. A --chat-template-file without that habit cures it.",
    ),
    Cause.NO_CHECKPOINT: (
        "The slot held the conversation, but this model can go back only to a checkpoint, and none was near.",
        "Raise the server's --ctx-checkpoints, or update llama.cpp.",
    ),
    Cause.RESTORE_FAILED: (
        "A snapshot was missing or damaged, or the server did not reuse it.",
        "Check the disk. `usher doctor` tells whether restores work.",
    ),
    Cause.SERVER_RESTARTED: (
        "The server restarted or slept, and no snapshot held the latest turns.",
        "With snapshots on, `usher run` saves before a stop or a sleep. After a crash, look at the server's log.",
    ),
    Cause.LORA_CHANGED: (
        "The request asked for other LoRA adapters or scales.",
        "Keep them the same within a conversation.",
    ),
    Cause.CACHING_OFF: (
        "Prompt caching is turned off, so the server computes every prompt whole.",
        'Take --no-cache-prompt off the server\'s command, or "cache_prompt": false out of the request.',
    ),
}
_KEEP_THOUGHTS = "Add --reasoning-preserve to the server's command: this template can keep thoughts."


def advice_on(cause: Cause, *, can_keep_thoughts: bool) -> dict[str, str]:
    explanation, cure = _TEXTS[cause]
    return {
        "explanation": explanation,
        "cure": _KEEP_THOUGHTS if cause is Cause.THOUGHTS_DROPPED and can_keep_thoughts else cure,
    }
