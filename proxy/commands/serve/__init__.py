"""`usher serve`."""
