"""The side that faces clients: routes, request bodies, wire formats and replies."""
