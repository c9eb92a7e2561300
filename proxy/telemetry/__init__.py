"""The log, the metrics, and the record of each request."""
