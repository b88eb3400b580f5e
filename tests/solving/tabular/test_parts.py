import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_recover.solving.tabular import dynamic_programming
from jaxrl_recover.solving.tabular.dynamic_programming import TableModel, evaluate, finish, optimise
from jaxrl_recover.solving.tabular.index import StateIndex
from jaxrl_recover.solving.tabular.lookup import Lookup

SEEDS = st.integers(0, 10**6)


@given(SEEDS, st.sampled_from([1, 2**12, 2**40]))
def test_the_index_numbers_codes_as_a_dict_would(seed, spacing):
    """Codes that are multiples of a power of two all want the same slot."""
    rng, index, known = np.random.default_rng(seed), StateIndex(), {}
    for size in (0, 5, 300, 3000 if spacing == 1 else 50):
        codes = (spacing * rng.integers(2 * size + 1, size=size)).astype(np.uint64)
        assert index.find(codes).tolist() == [known.get(it, -1) for it in codes.tolist()]
        before, (numbers, rows) = index.count, index.add(codes)
        assert numbers[rows].tolist() == list(range(before, index.count))
        assert numbers.tolist() == list(map(known.setdefault, codes.tolist(), numbers.tolist()))
    assert sorted(known.values()) == list(range(index.count))


FIND = jax.jit(lambda lookup, targets: lookup.find(targets, False))


@given(SEEDS)
def test_a_lookup_finds_the_nearest_entry_by_entry(seed):
    rng = np.random.default_rng(seed)
    cells = np.sort(rng.choice(216, 60, replace=False))
    keys = np.array(np.unravel_index(cells, (6, 6, 6))) / 10
    targets = np.hstack([keys, keys + 1e-9, rng.uniform(-0.2, 0.8, (3, 40))])

    def nearest(target):
        columns = np.arange(60)
        for row, wanted in zip(keys, target, strict=True):
            distances = np.abs(row[columns] - wanted)
            columns = columns[distances == distances.min()]
        return columns[0]

    assert FIND(Lookup.of(keys), targets).tolist() == list(map(nearest, targets.T))


def random_model(seed, states, scenarios, discount, levels=0):
    rng = np.random.default_rng(seed)
    successors = rng.integers(states, size=(states, 2, scenarios), dtype=np.int32)
    weights, rewards = rng.dirichlet(np.ones(scenarios)), rng.normal(size=(states, 2))
    moves = np.einsum("sakt,k->sat", np.eye(states)[successors], weights)
    return TableModel(successors, weights, rewards, discount, (range(states),) * levels), moves


@given(SEEDS, st.sampled_from([1, 3, 100]), st.sampled_from([0.5, 0.99, 1 - 1e-7]), st.booleans())
def test_policy_iteration_finds_the_best_of_all_policies(seed, scenarios, discount, krylov):
    (model, moves), rows = random_model(seed, 5, scenarios, discount), np.arange(5)
    values = [
        np.linalg.solve(np.eye(5) - discount * moves[rows, it], model.rewards[rows, it])
        for it in itertools.product((0, 1), repeat=5)
    ]
    with pytest.MonkeyPatch.context() as patch:
        for limit in ("_DIRECT", "_NARROW") * krylov:
            patch.setattr(dynamic_programming, limit, -10)
        solution = finish(optimise(model))
        for found in (solution.values, evaluate(model, solution)):
            np.testing.assert_allclose(found, np.max(values, axis=0), atol=1e-6 / (1 - discount))


@given(SEEDS, st.sampled_from([1, 3, 100]))
def test_backward_induction_in_blocks_matches_dense_products(seed, scenarios):
    (model, moves), expected = random_model(seed, 30, scenarios, 0.9, levels=4), np.zeros(30)
    for _ in range(4):
        expected = np.max(model.rewards + 0.9 * moves @ expected, axis=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamic_programming, "_BLOCK", 14)
        solution = finish(optimise(model))
    np.testing.assert_allclose([solution.values, evaluate(model, solution)], [expected] * 2)
