import asyncio

import pytest

from copima.pipelines.processors import apply_concurrently


@pytest.mark.parametrize("limit", [1, 3, 100])
def test_apply_concurrently_calls_each_value_within_limit(limit):
    active, active_counts, finished = set(), [], []

    async def process_value(value):
        active.add(value)
        active_counts.append(len(active))
        await asyncio.sleep(0)
        active.remove(value)
        finished.append(value)

    asyncio.run(apply_concurrently(process_value, range(10), limit))
    assert (sorted(finished), max(active_counts)) == (list(range(10)), min(limit, 10))


def test_apply_concurrently_raises_only_after_other_calls_end():
    finished = []

    async def process_value(value):
        await asyncio.sleep(0.001 * value)
        finished.append(1 / value)

    with pytest.raises(ZeroDivisionError):
        asyncio.run(apply_concurrently(process_value, range(3), 3))
    assert finished == [1, 0.5]
