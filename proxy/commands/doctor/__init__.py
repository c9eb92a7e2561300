"""`usher doctor`: finds out from a server's behaviour, or from its log, what makes it slow or wrong.

`server` connects and holds the safe ways to use a slot. `checkup` runs the modules in `checks`, `soak` repeats the
fragile cases, and `logs` reads a log. Each fills a `report.Report`, which `display` prints.
"""
