"""A llama-server and a model on this machine, for the demo, the benchmark and the tests."""
