"""The checks of a running server. Each takes the server and the report so far, and returns one outcome."""
