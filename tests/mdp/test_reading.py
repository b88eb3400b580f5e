"""Every way to write a batch of states gives the same arrays, or an error that says why."""

from collections import OrderedDict
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_recover.mdp.layout import Layout
from jaxrl_recover.mdp.reading import read, read_numbers
from jaxrl_recover.solving.policy import Reader
from tests.support import KEY


class Shop(NamedTuple):
    stock: int
    pipeline: np.ndarray


def layout_of(state):
    return Layout.of(jax.tree.map(lambda it: it if it is KEY else np.asarray(it), state))


SHOP, DICT = layout_of(Shop(0, np.zeros(2))), layout_of({"stock": 0, "pipeline": np.zeros(2)})
PAIR, VECTOR, NUMBER = layout_of((0.0, 0.0)), layout_of(np.zeros(2)), layout_of(0.0)
STOCKS, PIPELINES = np.array([4, 5, 6]), np.array([[0.5, 1], [1.5, 2], [2.5, 3]])
FRAME = pd.DataFrame(
    {"pipeline[1]": PIPELINES[:, 1], "note": list("abc"), "stock": STOCKS.astype(np.float32)}
).assign(**{"pipeline[0]": PIPELINES[:, 0]})
BY_NAME = [
    FRAME,
    FRAME.astype({"stock": "Int64"}),
    FRAME.to_records(),
    FRAME.to_dict("list"),
    FRAME.to_dict("records"),
    pd.DataFrame({"stock": STOCKS, "pipeline": list(PIPELINES)}),
    {"stock": FRAME.stock, "pipeline": PIPELINES.tolist()},
    Shop(STOCKS, PIPELINES),
    list(map(Shop, STOCKS, PIPELINES)),
]
ROWS = np.column_stack([STOCKS, PIPELINES])
BY_PLACE = [ROWS, ROWS.tolist(), pd.DataFrame(ROWS), (STOCKS, PIPELINES)]


@pytest.mark.parametrize(
    ("layout", "value"),
    [*((DICT, it) for it in BY_NAME), *((SHOP, it) for it in BY_NAME + BY_PLACE)],
)
def test_all_forms_give_the_same_batch(layout, value):
    states, shape = read(layout, value)
    assert shape == (3,) and jax.tree.structure(states) == layout.structure
    found = states if layout is DICT else states._asdict()
    np.testing.assert_array_equal(found["stock"], STOCKS, strict=True)
    np.testing.assert_array_equal(found["pipeline"], PIPELINES)


def test_a_row_is_one_state_and_a_column_is_a_batch():
    state, shape = read(SHOP, FRAME.iloc[1])
    assert (shape, state.stock, state.pipeline.tolist()) == ((), 5, [1.5, 2])
    assert read(PAIR, [1, 2]) == ((1, 2), ())
    assert read(NUMBER, FRAME.stock).tree.tolist() == [4, 5, 6]
    assert read(layout_of({"stock": 0}), FRAME.stock).shape == (3,)
    assert read(SHOP, FRAME[:1]).shape == (1,)


def test_a_leaf_without_the_batchs_axis_is_shared_and_a_key_may_be_left_out():
    states, _ = read(layout_of({"a": 0, "b": 0.0, "key": KEY}), {"a": [1, 2], "b": 0.5})
    assert states["b"].tolist() == [0.5, 0.5] and states["key"].shape == (2,)


@pytest.mark.parametrize(
    ("layout", "value", "message"),
    [
        (SHOP, FRAME.drop(columns="pipeline[1]"), r"lacks the columns \['pipeline\[1\]'\]"),
        (DICT, {"stok": 1, "pipeline": [0, 0]}, r"lacks the columns \['stock'\]; it has .*stok"),
        (SHOP, pd.DataFrame(ROWS, columns=list("abc")), "lacks the columns"),
        (SHOP, pd.Series([1, 2, 3], list("abc")), "lacks the columns"),
        (SHOP, pd.concat([FRAME, FRAME.stock], axis=1), "more than one column named 'stock'"),
        (DICT, ROWS, "does not say which number is which"),
        (DICT, pd.DataFrame(ROWS), "does not say which number is which"),
        (PAIR, ((1, 2), (3, 4)), "ambiguous: each of its 2 items could be one state"),
        (PAIR, ([1, 2], [3, 4, 5]), "batches must have one shape"),
        (PAIR, (np.ones((3, 1)), np.ones(3)), "batches must have one shape"),
        (PAIR, (FRAME.stock, FRAME.stock[::-1]), "index in different orders"),
        (VECTOR, np.ones((2, 5)), r"must have shape \(2,\), got \(2, 5\)"),
        (VECTOR, [[1, 2], [3]], "rectangular"),
    ],
)
def test_what_is_lacking_or_ambiguous_is_explained(layout, value, message):
    with pytest.raises(ValueError, match=message):
        read(layout, value)


@pytest.mark.parametrize(
    ("shape", "count", "batch"),
    [((), 1, ()), ((1,), 1, ()), ((5,), 1, (5,)), ((1, 4), 4, (1,)), ((5, 2, 2), 4, (5,))],
)
def test_observations_are_known_by_their_size(shape, count, batch):
    assert read_numbers("observation", np.zeros(shape), count).shape == batch


def test_a_row_is_no_observation_unless_it_can_be_nothing_else():
    def reader(layout, entries):
        return Reader(lambda h, state: state, None, None, layout, entries, np.dtype(float))

    assert reader(PAIR, 3).read([1, 2, 3])[0].observe is None
    with pytest.raises(ValueError, match="could be a state, or what observe gives"):
        reader(PAIR, 2).read([1, 2])
    with pytest.raises(ValueError, match=r"state must have shape \(2,\)"):
        reader(VECTOR, 1).read([1, 2, 3])


LEAVES = st.builds(
    np.zeros, st.sampled_from([(), (1,), (3,), (2, 2)]), st.sampled_from([bool, int, np.float32])
)
STATES = st.recursive(
    LEAVES,
    lambda parts: (
        st.dictionaries(st.sampled_from(["z", "a", "h"]), parts, min_size=1)
        | st.builds(lambda *it: OrderedDict(zip("za", it, strict=True)), parts, parts)
        | st.builds(Shop, parts, parts | st.none())
        | st.lists(parts, min_size=1, max_size=2)
        | st.tuples(parts, parts)
    ),
    max_leaves=5,
)


@given(STATES, st.integers(1, 3), st.randoms())
def test_any_state_survives_a_shuffled_frame_and_a_file(state, count, random):
    rng, layout = np.random.default_rng(0), Layout.of(state)
    states = jax.tree.map(
        lambda it: rng.integers(9, size=(count, *it.shape)).astype(it.dtype), state
    )
    columns = layout.by_column(states)
    frame = pd.DataFrame(columns)[random.sample(list(columns), len(columns))]
    assert frame.shape == (count, sum(it.size for it in jax.tree.leaves(state)))
    for known in (layout, Layout.from_outline(layout.outline())):
        for value in (frame, frame.astype(float), states):
            found = jax.tree.leaves(read(known, value).tree)
            for new, old in zip(found, jax.tree.leaves(states), strict=True):
                np.testing.assert_array_equal(new, old)
