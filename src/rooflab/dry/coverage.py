"""Which sides of its guesses a dry run has taken, so that a later pass can take those that are left."""

# The instructions on each side of a branch or a mask.
GuessSides = tuple[frozenset[int], frozenset[int]]


class Coverage:
    """A side is named by its guess's instruction, and 0 or 1."""

    def __init__(self) -> None:
        self._taken: set[tuple[int, int]] = set()
        self._accesses: dict[tuple[int, int], frozenset[int]] = {}
        self._wanted: set[tuple[int, int]] = set()

    def choose(self, index: int, sides: GuessSides, usual: int, accesses: frozenset[int]) -> int:
        """Side 0 or 1: one that is wanted, else one that leads to a guess with a wanted side, else the usual one."""
        wanted = [side for side in (0, 1) if (index, side) in self._wanted]
        leading = [side for side in (0, 1) if any(other in sides[side] - sides[1 - side] for other, _ in self._wanted)]
        side = [*wanted, *leading, usual][0]
        if (index, side) not in self._taken:
            self._taken.add((index, side))
            self._accesses[index, 1 - side] = accesses & sides[1 - side] - sides[side]
        return side

    def plan(self) -> bool:
        """Makes the next pass take the sides that have accesses and that no pass has taken. False if there are none."""
        self._wanted = {side for side, accesses in self._accesses.items() if accesses and side not in self._taken}
        return bool(self._wanted)

    def left_out(self) -> list[int]:
        """The accesses and calls on the sides that no pass took."""
        return sorted({index for side in self._accesses.keys() - self._taken for index in self._accesses[side]})
