"""What to do, decided without doing it. `engine` takes `events`, returns `commands`, and shows `views`.

docs/architecture.md has the map and the glossary.
"""
