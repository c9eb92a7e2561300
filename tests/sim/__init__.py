"""The real engine against a model of llama-server, in virtual time.

clock       virtual time, and clients as generators
setups      builds, models, flags and hardware
memory      what a slot holds, and how it rolls back
cells       where the slots' tokens lie in a shared pool
server      the model of llama-server
chat        messages, and the templates that render them
fronts      what a client talks to; `Direct` is the server alone
usher       the engine, with a driver like the proxy's
arms        both fronts, ready for use
sessions    seeded sessions; `traces` reads recorded ones

The model covers three builds and three kinds of memory, and knows when its state is wrong. `test_answers` and
`test_waits` test the proxy's promises as properties over random servers, clients and faults.

`tests/contract` keeps the model honest. Its facts must hold for the model and the real server alike, and seeded scripts
must prefill the same tokens on both, within 3%. On b11434, further scripts compare each slot's checkpoints and each
entry of a tight RAM cache with the server's own log. The scripts make one request at a time, and check no times.
"""
