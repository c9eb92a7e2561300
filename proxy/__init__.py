"""What acts: HTTP in, llama-server out, files, metrics and commands. `policies` decides.

serve, app      the process, and its routes
exchange        one generation request, from its body to its log line; `passthrough` takes all others
fleet           the upstreams; each `upstream` has one `station` per loaded model
station         the one owner of a server's slot state; nothing awaits between deciding and reserving
warming         takes the steps that warm a slot; `executor` makes their calls, with `rendering` and `store`
forwarding      sends the client's own request, and relays the reply through `downstream`
llama           llama-server's API; `dialects` are the clients' wire formats
"""
