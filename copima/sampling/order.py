"""A seeded random order of all project ids, which needs no list of them."""

from collections.abc import Iterator
from hashlib import blake2b

ROUND_COUNT = 8
# The order stays the same until `max_id` reaches the next power of 4.
MIN_HALF_BITS = 7


class IdOrder:
    """A Feistel permutation between ranks and the numbers below a power of 4."""

    def __init__(self, seed: int, max_id: int) -> None:
        self._seed, self.max_id = seed, max_id
        self._half_bits = max(MIN_HALF_BITS, (max_id.bit_length() + 1) // 2)

    def iterate_ids(self) -> Iterator[int]:
        """Yield each id from 1 to `max_id`, by rank."""
        numbers = (self._permute_number(rank, range(ROUND_COUNT)) for rank in range(1 << 2 * self._half_bits))
        return (number for number in numbers if 0 < number <= self.max_id)

    def get_rank(self, project_id: int) -> int:
        return self._permute_number(project_id, range(ROUND_COUNT - 1, -1, -1))

    def _permute_number(self, number: int, rounds: range) -> int:
        bits = self._half_bits
        left, right = divmod(number, 1 << bits)
        for index in rounds:
            digest = blake2b(b"%d %d %d" % (self._seed, index, right), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(digest) % (1 << bits)
        return right << bits | left
