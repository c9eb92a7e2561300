"""The identity headers of a main agent and of its sub-agent, for each client that sends any."""

FAMILIES = {
    "opencode": lambda root: [
        {"x-session-id": root, "x-session-affinity": root},
        {"x-session-id": f"sub-{root}", "x-session-affinity": f"sub-{root}", "x-parent-session-id": root},
    ],
    "codex": lambda root: [
        {"session-id": root, "thread-id": f"main-{root}"},
        {"session-id": root, "thread-id": f"sub-{root}", "x-codex-parent-thread-id": f"main-{root}"},
    ],
    "claude": lambda root: [
        {"x-claude-code-session-id": root},
        {"x-claude-code-session-id": root, "x-claude-code-agent-id": f"sub-{root}"},
    ],
}
