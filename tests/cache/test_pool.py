import random

import pytest

from sennit.backends.cpu import CpuBackend
from sennit.cache.pool import Budget, Pool

BUDGET_BYTES = 1 << 20


def fill(pool):
    return list(iter(pool.allocate, None))


def test_a_unit_is_reused_only_after_its_last_reference():
    pool = Pool(Budget(BUDGET_BYTES), BUDGET_BYTES // 4, CpuBackend())
    assert fill(pool) == [0, 1, 2, 3]
    pool.release(pool.retain(2))
    assert pool.allocate() is None
    pool.release(2)
    assert pool.allocate() == 2


def test_memory_is_committed_on_demand_and_moves_between_pools():
    budget = Budget(BUDGET_BYTES)
    first, second = Pool(budget, 3000, CpuBackend()), Pool(budget, 50_000, CpuBackend())
    assert budget.committed_bytes == 0
    units = fill(first)
    assert len(units) == BUDGET_BYTES // 3000 and second.allocate() is None
    for unit in units:
        first.release(unit)
    assert len(fill(second)) == BUDGET_BYTES // 50_000
    assert budget.committed_bytes <= BUDGET_BYTES


@pytest.mark.parametrize("seed", range(3))
def test_returning_memory_never_touches_a_live_unit(seed):
    rng, budget = random.Random(seed), Budget(BUDGET_BYTES)
    pools, live = [Pool(budget, size, CpuBackend()) for size in (3000, 8192, 50_000)], []
    for turn in range(3000):
        pool = pools[turn // 250 % len(pools)]
        if rng.random() < 0.6 and (unit := pool.allocate()) is not None:
            pool.memory.units[unit] = (mark := rng.randint(1, 255))
            live.append((pool, unit, mark))
        elif live:
            pool, unit, mark = live.pop(rng.randrange(len(live)))
            assert (pool.memory.units[unit] == mark).all()
            pool.release(unit)
        assert (
            sum(pool.num_live * pool.unit_bytes for pool in pools) <= budget.committed_bytes <= BUDGET_BYTES
        )
