"""The rules that choose the next step of a request or a background task. `learning` takes in each step's result."""
