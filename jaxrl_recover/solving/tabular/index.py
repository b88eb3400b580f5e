"""Numbering states by their 64-bit codes, millions at a time."""

import numpy as np
from jaxtyping import Int, UInt64

_SLOTS_A_CODE = 4  # At least, so that few searches go past their first slot.


class StateIndex:
    """A hash table with linear probing. Codes are numbered from 0, as they are added."""

    def __init__(self) -> None:
        self.count = 0
        self._codes, self._slots = np.zeros(0, np.uint64), np.zeros(0, np.int32)
        self._reserve(1024)

    @property
    def codes(self) -> UInt64[np.ndarray, " count"]:
        """All the codes, in the order of their numbers."""
        return self._codes[: self.count]

    def find(self, codes: UInt64[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Return the number of each code, or -1 if it was never added."""
        slots = self._first_slots(codes)
        numbers = self._slots.take(slots)
        rows = np.flatnonzero((self._codes.take(numbers) != codes) & (numbers >= 0))
        while len(rows):
            slots[rows] = (slots[rows] + 1) % len(self._slots)
            found = numbers[rows] = self._slots[slots[rows]]
            rows = rows[(self._codes[found] != codes[rows]) & (found >= 0)]
        return numbers

    def add(
        self, codes: UInt64[np.ndarray, " n"]
    ) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " new"]]:
        """Return each code's number, and for each new number a row that has its code."""
        numbers = self.find(codes)
        missing = np.flatnonzero(numbers < 0)
        new, inverse = np.unique(codes[missing], return_inverse=True)
        numbers[missing] = self.count + inverse
        rows = np.empty(len(new), int)
        rows[inverse] = missing
        if self.count + len(new) > len(self._codes):
            self._reserve(self.count + len(new))
        self._insert(new)
        return numbers, rows

    def _first_slots(self, codes: np.ndarray) -> np.ndarray:
        return codes.view(np.int64) & (len(self._slots) - 1)

    def _reserve(self, count: int) -> None:
        known, size = self.codes, 2 ** count.bit_length()
        self._codes = np.zeros(size, np.uint64)
        self._slots, self.count = np.full(_SLOTS_A_CODE * size, -1, np.int32), 0
        self._insert(known)

    def _insert(self, codes: np.ndarray) -> None:
        numbers, slots = self.count + np.arange(len(codes)), self._first_slots(codes)
        self._codes[numbers] = codes
        self.count += len(codes)
        while len(numbers):
            free = self._slots[slots] < 0
            self._slots[slots[free]] = numbers[free]
            waiting = self._slots[slots] != numbers
            numbers, slots = numbers[waiting], (slots[waiting] + 1) % len(self._slots)
