"""A least-recently-used cache whose limit is in bytes."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

T = TypeVar("T")


class ByteCache(Generic[T]):
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries = LRUCache[Hashable, tuple[T, int]](capacity, lambda entry: entry[1])
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return int(self._entries.currsize)

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            return self._entries.get(key, (None, 0))[0]

    def pop(self, key: Hashable) -> T | None:
        with self._lock:
            return self._entries.pop(key, (None, 0))[0]

    def put(self, key: Hashable, value: T, nbytes: int) -> bool:
        """False if the value is larger than the whole cache."""
        if nbytes > self.capacity:
            return False
        with self._lock:
            self._entries[key] = value, nbytes
        return True
