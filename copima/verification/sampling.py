"""Seeded, weighted sampling."""

import math
from collections.abc import Mapping
from random import Random
from statistics import median


def sample_keys(sizes: Mapping[str, int], count: int, seed: int) -> list[str]:
    """Return `count` keys without replacement, with a probability that grows linearly with their size.

    The median size is added to each weight, since a size of 0 can itself be an error that the caller must detect.
    """
    base_weight = max(1, median(sizes.values())) if sizes else 1

    def draw_priority(key: str) -> float:  # Efraimidis and Spirakis; one generator per key keeps samples stable
        return -math.log(1 - Random(f"{seed} {key}").random()) / (sizes[key] + base_weight)

    return sorted(sizes, key=draw_priority)[:count]
