"""What a request holds and what a reply looks like. Pure functions, which the proxy may call too."""
