"""What a job does next: one list of rules for each goal. `learning` takes in each result."""
