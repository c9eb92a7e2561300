"""The part of llama-usher that does input and output: HTTP, calls to llama-server, files, metrics and commands.

The decisions are made in `policies`. docs/architecture.md has the map.
"""
