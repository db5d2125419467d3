"""The order in which workgroups start. A card promises none, and only a kernel with atomics can depend on it."""

import numpy as np


class StartOrder:
    """Shuffles each run of `resident` workgroups, which the card holds at once. The lowest is in the second half."""

    def __init__(self, count: int, resident: int, random: np.random.Generator) -> None:
        self._window = max(1, min(count, resident))
        self._whole = count // self._window * self._window
        self._shuffled, self._rest = random.permutation(self._window), random.permutation(count - self._whole or 1)
        if self._shuffled.argmin() < self._window // 2:
            self._shuffled = self._shuffled[::-1]

    def linear_ids(self, ordinals: np.ndarray) -> np.ndarray:
        within = ordinals % self._window
        shuffled = np.where(ordinals < self._whole, self._shuffled[within], self._rest[within % len(self._rest)])
        return ordinals - within + shuffled
