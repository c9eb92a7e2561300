"""Virtual time."""

import heapq
import itertools
import math

_MAX_EVENTS = 2_000_000


class Clock:
    def __init__(self):
        self.now = 1e6
        self._due, self._order = [], itertools.count()

    def after(self, delay_s, action, *arguments):
        """Returns a function that calls it off."""
        entry = [self.now + max(0, delay_s), next(self._order), action, arguments]
        heapq.heappush(self._due, entry)
        return lambda: entry.__setitem__(2, None)

    def run(self, until=lambda: False, at_most_s=math.inf):
        end = self.now + at_most_s
        for count in itertools.count():
            if not self._due or until() or self._due[0][0] > end:
                return
            assert count < _MAX_EVENTS, "it goes round in circles"
            time, _, action, arguments = heapq.heappop(self._due)
            if action is not None:
                self.now = time
                action(*arguments)

    def start(self, process, then=lambda result: None):
        """Runs a generator. It yields seconds to sleep, generators to run side by side, or a function that takes
        what resumes it."""

        def resume(value=None):
            try:
                wanted = process.send(value)
            except StopIteration as stop:
                then(stop.value)
                return
            if callable(wanted):
                wanted(lambda result=None: self.after(0, resume, result))
            elif isinstance(wanted, list):
                self._together(wanted, resume)
            else:
                self.after(wanted, resume)

        self.after(0, resume)

    def finish(self, *processes, at_most_s=1e8):
        """Returns what the generators return."""
        results = []
        self._together(processes, results.append)
        self.run(until=lambda: results, at_most_s=at_most_s)
        assert results, "it never ended"
        return results[0]

    def _together(self, processes, then):
        results = {}

        def ended(index, result):
            results[index] = result
            if len(results) == len(processes):
                then([results[index] for index in range(len(processes))])

        for index, process in enumerate(processes):
            self.start(process, lambda result, index=index: ended(index, result))
        if not processes:
            then([])
