"""llama-server's own settings, and the flags to add to them. Pure functions, which the proxy may call too."""
