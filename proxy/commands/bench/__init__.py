"""`usher bench`: seeded agent workloads, played directly and through the proxy.

workloads  what the agents send, written as a `script`
client     plays a script against any URL
meter      what the server itself counted, and the floor
measure    one workload against one URL, as a `Result`
arms       the processes that each arm of a comparison runs against
survey     which workloads a server can run
compare    every workload on every arm
report     tables and JSON; `plot` draws them
"""
