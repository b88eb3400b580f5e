"""What the tests of the files in format 2 share."""

import shutil
from pathlib import Path

import jax
import numpy as np

import jaxrl_recover as rr
from tests.storage.released_2 import DATA


def copy_of(name, folder):
    return Path(shutil.copy(DATA / f"{name}.safetensors", folder))


def assert_acts_alike(found, saved):
    assert found.keys() == saved.keys()
    for name, values in saved.items():  # The networks are float32.
        np.testing.assert_allclose(found[name], values, rtol=1e-5, atol=1e-5, err_msg=name)


def resume(name, folder, finish):
    """Finish a sweep, check that its file kept two results and gained the last, and return all."""
    path = copy_of(name, folder)
    before, results, after = rr.load(path), finish(path), rr.load(path)
    assert (before["stages"].tolist(), after["stages"].tolist()) == ([2, 2, 0], [2, 2, 2])
    old, new = jax.device_get((before["results"], after["results"]))
    for leaf, values in old.items():
        np.testing.assert_array_equal(new[leaf][:2], values[:2])
    return results
