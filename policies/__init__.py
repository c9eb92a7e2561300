"""Decides what the proxy does, and performs no I/O. `engine` takes `events`, returns `commands`, and shows `views`.

docs/architecture.md has the map and the glossary.
"""
