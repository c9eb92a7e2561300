"""Snapshot files and their index."""
