"""The jobs on one server, its slots, and the pool that they share."""
