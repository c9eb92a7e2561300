"""The project's own benchmarks. Run one from the checkout, on an idle machine: `python -m tests.benchmarks.NAME`.

peers       the standard workloads, and other proxies on the swarm; draws the README's plot
coalescing  a long history on the build that splits its batches, and on one that does not
floor       prefill against the floor for every build, model and slot layout
overhead    the proxy's own time and memory, in front of a fake server
dispatch    the engine's time for one decision, with a full catalog
soak        5,000 requests with disconnects and server kills
sessions    recorded sessions at their real size, in the simulator
"""
