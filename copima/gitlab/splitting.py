"""Splits a failed request, so that the part that causes the failure is isolated in few retries."""

from collections.abc import Sequence
from itertools import batched
from math import ceil


def split_failed_items[T](items: Sequence[T], is_timeout: bool) -> list[tuple[T, ...]]:
    """Return the batches in which to retry `items`. A timeout is usually fixed by halving, and an error is not."""
    return list(batched(items, max(1, ceil(len(items) / (2 if is_timeout else 4))), strict=False))
