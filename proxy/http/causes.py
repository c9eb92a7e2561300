"""What each cause of a cache miss means, and what cures it."""

from policies.views import Cause, Miss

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
        "None is needed once. If it recurs in a long conversation, raise the server's --ctx-checkpoints.",
    ),
    Cause.RESTORE_FAILED: (
        "The server could not load a snapshot, or did not reuse it.",
        "None is needed once. If it recurs, the proxy stops restoring, and `usher doctor` tells whether restores work.",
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
    Cause.CONTEXT_SHIFTED: (
        "The last reply ran past the end of the context, so the server dropped earlier tokens to make room.",
        "Raise the server's --ctx-size, or tell the agent the real size so that it compacts in time.",
    ),
    Cause.PROXY: (
        "The server alone would have reused these tokens. The proxy lost them by this move: {move}.",
        "None is needed. The ledger counts the loss, and stops a move that keeps losing.",
    ),
}
_KEEP_THOUGHTS = "Add --reasoning-preserve to the server's command: this template can keep thoughts."
_CHECKPOINT_CURES = {  # by how far the server can go back
    "never": "This server keeps no checkpoints. Take --ctx-checkpoints 0 off its command.",
    "to-marks": "Update llama.cpp: this build makes checkpoints only at user messages.",
}


def advice_on(miss: Miss, *, can_keep_thoughts: bool, rewind: str | None) -> dict[str, str]:
    """Returns two texts for the user about a cache miss: an explanation, and the cure that fits this server."""
    explanation, cure = _TEXTS[miss.cause]
    if miss.cause is Cause.THOUGHTS_DROPPED and can_keep_thoughts:
        cure = _KEEP_THOUGHTS
    elif miss.cause is Cause.NO_CHECKPOINT:
        cure = _CHECKPOINT_CURES.get(rewind or "", cure)
    return {"explanation": explanation.format(move=miss.move), "cure": cure}
