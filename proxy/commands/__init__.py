"""The `usher` commands. No layer that serves requests imports them."""
