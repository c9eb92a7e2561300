"""The checks of a running server. Each takes the patient and the report so far, and returns one outcome."""
