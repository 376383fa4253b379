"""Lets one call at a time use each stream."""

import threading
from collections.abc import Set


class Turns:
    """A lock for each of many objects, which a batch takes in one step and so cannot deadlock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)
        self._busy: set[object] = set()
        self._waiting = False  # Waking nobody would cost as much as all the rest.

    def take(self, group: Set[object]) -> None:
        """Waits until no other call has any of these."""
        with self._lock:
            while not self._busy.isdisjoint(group):
                self._waiting = True
                self._freed.wait()
            self._busy |= group

    def give_back(self, group: Set[object]) -> None:
        with self._lock:
            self._busy -= group
            if self._waiting:
                self._waiting = False
                self._freed.notify_all()
