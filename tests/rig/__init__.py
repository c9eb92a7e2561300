"""Real llama-servers, small models and the real `usher` command, for tests and benchmarks."""
