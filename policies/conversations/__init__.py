"""Which conversation a request continues, and why it missed the cache."""
