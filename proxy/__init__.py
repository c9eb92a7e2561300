"""What acts: HTTP in, llama-server out, files, metrics and commands. docs/architecture.md has the map."""
