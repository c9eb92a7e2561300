"""What to do, decided without doing it: events and `now` go in, decisions with their reasons come out.

A request passes these modules in order:

    prompts, profiles   what the request holds, and what its client's headers hint at
    conversations       which conversation it continues
    balancing           which server takes a new conversation
    scheduler           when it may start (with pool: whether its tokens fit)
    placement           in which slot
    preparation         the steps that warm that slot (parking: those that save what it held)
    trust               whether a call may reuse what that slot holds
    slots               when a call may be sent, so that no pin ever meets a busy slot
    learning, misses    what its outcome says about the server, and why a cache missed

The server always computes the answer from the client's own request. So everything here but `slots`, `trust` and
the identity of a snapshot is a guess about cost: a wrong one loses time, never an answer.
"""
