"""What the proxy keeps on disk: snapshot files, their index, and the history of requests."""
