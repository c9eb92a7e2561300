"""What is particular to llama-server: its HTTP API, its command line and its files."""
