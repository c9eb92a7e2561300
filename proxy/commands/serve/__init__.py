"""`usher run` and `usher serve`."""
