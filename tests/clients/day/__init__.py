"""A scripted day in the real agents' terminal UIs, directly and through the proxy. `make agents-day` plays it.

The day has tool loops, Esc in a tool and in an answer, plan mode and back, `/compact`, an automatic compaction, and a
restart of agent, proxy and server. It is played on `tiny-qwen` with one slot.

- A pause follows each turn, for 20 s (`--pause`) and then until the proxy is idle.
- The proxy gets Qwen3.5's own template. Directly, Codex and Claude Code get one that allows later system messages.
- The contexts are small, so that each agent compacts by itself, and pi keeps 3,000 recent tokens instead of 20,000.
"""
