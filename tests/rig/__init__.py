"""Real llama-servers, small models and the real `usher` command, for tests and benchmarks.

Tests assert counts and answers, and leave times to the benchmarks. Greedy text is a weak test of sameness, so
`assert_same_as_cold` compares the first token's top log-probabilities with those of an uncached direct request.

The rig's `usher serve` takes its own calls to be affordable, so that a busy machine does not change its plans. The
tests of longer waits use the unchanged `usher run`.
"""
