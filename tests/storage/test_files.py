import dataclasses
import os
import pickle
import stat
from functools import partial
from pathlib import Path
from typing import NamedTuple

import chex
import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

import jaxrl_recover as rr
from jaxrl_recover.storage import files
from tests.support import KEY, teacher

VERSION_1 = Path(__file__).parents[1] / "data" / "version_1.safetensors"


def assert_same(first, second):
    chex.assert_trees_all_equal_structs(first, second)
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), first, second)


@pytest.mark.key
@pytest.mark.filterwarnings("ignore:.*is loaded as float32")
def test_a_version_1_file_always_opens():
    saved = rr.load(VERSION_1)
    fit = saved["fit"]
    assert saved["family"] == rr.TwoLayer(2, rr.leaky_relu(0.25), bias=True)
    # (1 + 4 + 0.5) - 0.25 (-2 - 1) + 3
    assert fit.model([1, 2]) == 9.25
    assert (fit.status, fit.residual, fit.queries) == (rr.Status.NOISY, 0.125, 100)
    assert fit.stderr([1, 2]) == pytest.approx(np.hypot(0.375, 0.5))
    assert saved["parts"].ok
    np.testing.assert_array_equal(saved["parts"].weights, [2, -1])
    assert saved["notes"] == ("text", [1, 2.5, None, True])


def test_the_other_classes_of_version_1_always_open():
    saved = rr.load(VERSION_1.with_name("classes_1.safetensors"))
    assert saved["families"] == [
        rr.LowRank((2, 3), constant=True),
        rr.Ridge(1, 2),
        rr.Polynomial(2, homogeneous=True),
        rr.baselines.Lifted(3),
        rr.baselines.RandomFeatures(5, bias=True),
        rr.baselines.AdamNetwork(4, rate=0.5, steps=7, batch_size=3, decay=0.25),
    ]
    # 2 - 27 + 0.5; 1 + 2 * 2 + 3 * 4; 1 + 2 * 2 + 3 * 4
    assert [model([1, 2]) for model in saved["models"]] == [-24.5, 17, 17]
    run = saved["run"]
    assert run.ok and (run.rounds, run.queries) == (10, 28)
    np.testing.assert_allclose([run.action, run.theta], [[0, 1], [0, 1]], atol=1e-6)


def test_a_version_1_sweep_checkpoint_always_opens():
    saved = rr.load(VERSION_1.with_name("sweep_1.safetensors"))
    assert saved["stages"].tolist() == [2, 2, 3]
    assert saved["results"]["['square']"].tolist() == [1, 4, 9]


def test_the_other_nodes_of_version_1_always_open():
    saved = rr.load(VERSION_1.with_name("record_1.safetensors"))
    np.testing.assert_array_equal(saved["steps"], np.int64(3 * 10**9), strict=True)
    assert saved["key"] == jax.random.key(7)
    assert (saved["value"].mean, saved["value"].stderr) == (2.5, 0.25)


def test_batched_and_non_finite_models_survive(tmp_path):
    batch = jax.vmap(lambda key: rr.envs.teacher(key, 4, 2, dtype="float32"))(jax.random.split(KEY))
    models = [
        batch,
        jax.tree.map(lambda leaf: np.nan * leaf, teacher(0, 3, 2, rr.monomial(3), True)),
    ]
    rr.save(tmp_path / "models", models)
    assert_same(rr.load(str(tmp_path / "models")), models)


@given(
    array_strategies.arrays(
        st.sampled_from(["float32", "float64", "int32", "bool"]),
        array_strategies.array_shapes(min_dims=0, min_side=0),
    )
)
def test_any_array_survives_in_any_layout(tmp_path_factory, array):
    path = tmp_path_factory.mktemp("arrays") / "file"
    rr.save(path, (array, array.T))
    assert_same(rr.load(path), (array, array.T))


DTYPES = st.one_of(
    array_strategies.boolean_dtypes(),
    array_strategies.integer_dtypes(),
    array_strategies.unsigned_integer_dtypes(),
    array_strategies.floating_dtypes(),
)
LEAVES = st.one_of(
    array_strategies.arrays(DTYPES, array_strategies.array_shapes(min_dims=0, min_side=0)),
    DTYPES.flatmap(array_strategies.from_dtype),
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
)


def containers(items):
    lists = st.lists(items, max_size=3)
    return lists | lists.map(tuple) | st.dictionaries(st.text(), items, max_size=3)


@given(st.recursive(LEAVES, containers, max_leaves=6))
@example([np.arange(4).astype(kind) for kind in (">i4", ">u2", ">f2", ">f8", "<u8", "q")])
@example({"array": "0", "dict": {"class": None, "fields": []}})
def test_whatever_save_accepts_load_returns(tmp_path_factory, saved):
    path = tmp_path_factory.mktemp("trees") / "file"
    rr.save(path, saved)
    loaded = rr.load(path)
    assert jax.tree.structure(loaded) == jax.tree.structure(saved)
    for new, old in zip(jax.tree.leaves(loaded), jax.tree.leaves(saved), strict=True):
        assert np.asarray(new).dtype.name == np.asarray(old).dtype.name
        np.testing.assert_array_equal(new, old)


def nested(depth):
    return [nested(depth - 1)] if depth else 1


@pytest.mark.parametrize(
    ("unsavable", "message"),
    [
        (np.ones(2, complex), "of dtype complex128"),
        (np.ones(2, jax.numpy.bfloat16), "of dtype bfloat16"),
        (np.ones(2, jax.numpy.float8_e5m2), "of dtype float8_e5m2"),
        (np.array(["text"]), "of dtype"),
        (np.timedelta64(1, "s"), "of dtype timedelta64"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked entries"),
        ({1: 2}, "of type dict"),
        (nested(101), "over 100 levels deep"),
        ([0.5] * 1000, "Give long lists of numbers as arrays"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_load_could_not_return_is_refused(unsavable, message, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_HEADER", 5000)
    rr.save(tmp_path / "file", nested(100))
    with pytest.raises((TypeError, ValueError), match=message):
        rr.save(tmp_path / "file", unsavable)
    assert rr.load(tmp_path / "file") == nested(100)


@pytest.mark.parametrize("mode", [0o640, 0o600, 0o666])
def test_a_replaced_file_keeps_its_permissions_and_its_links(mode, tmp_path):
    path, link = tmp_path / "file", tmp_path / "link"
    rr.save(path, "old")
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(mode)
    os.utime(path, (0, 0))
    link.symlink_to(path)
    rr.save(link, "new")
    assert stat.S_IMODE(path.stat().st_mode) == mode and path.stat().st_mtime > 0
    assert link.is_symlink() and rr.load(path) == "new"


def test_the_file_is_synced_before_the_rename_and_its_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []

    def note(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.exists()))

    monkeypatch.setattr(os, "fsync", note)
    rr.save(path, 1)
    assert synced == [(False, False), (True, True)]


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        rr.save(tmp_path / "pipe", 1)
    assert (tmp_path / "pipe").is_fifo()


def test_a_users_class_is_saved_once_registered(tmp_path):
    class Pair(NamedTuple):
        first: jax.Array

    @dataclasses.dataclass(frozen=True)
    class Holder:
        pair: Pair

    with pytest.raises(TypeError, match=r"cannot save obj, of type Holder.*rr.register"):
        rr.save(tmp_path / "file", Holder(Pair(1.5)))
    rr.register(Pair, "tests.Pair")
    rr.register(Holder, "tests.Holder")
    rr.save(tmp_path / "file", Holder(Pair(1.5)))
    assert rr.load(tmp_path / "file") == Holder(Pair(1.5))
    with pytest.raises(ValueError, match="already registered"):
        rr.register(Pair, "tests.Holder")
    with pytest.raises(ValueError, match="kept for the library"):
        rr.register(Pair, "rr.Pair")


def test_a_class_that_gains_a_field_needs_a_default(tmp_path):
    def define(*fields):
        return rr.register(dataclasses.make_dataclass("Grown", fields, frozen=True), "tests.Grown")

    rr.save(tmp_path / "file", define("width")(np.int64(3)))
    grown = define("width", ("bias", bool, False))
    assert {rr.load(tmp_path / "file")} == {grown(3, False)}
    define("width", "bias")
    with pytest.raises(ValueError, match=r"has fields \['width'\]"):
        rr.load(tmp_path / "file")


def test_an_experiments_record_survives_without_x64(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with jax.enable_x64(False):
        value, keys = rr.Value(np.float32(2), np.float32("nan")), jax.random.split(KEY)
        record = [np.int64(3 * 10**9), np.array([2**40 + 5]), np.float64(0.1), value]
        rr.save("~/file", (record, keys))
        loaded, loaded_keys = rr.load(tmp_path / "file")
    assert_same(loaded, record)
    assert jax.random.bits(loaded_keys[1]) == jax.random.bits(keys[1])


def test_a_failed_save_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    path = tmp_path / "file"
    rr.save(path, "old")

    def disk_full(_):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="disk full"):
        rr.save(path, "new")
    assert rr.load(path) == "old"
    assert list(tmp_path.iterdir()) == [path]


def with_version(data, version):
    return data.replace(b'"version":"1"', f'"version":"{version}"'.encode())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-5], "truncated"),
        (lambda data: data[:30], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: pickle.dumps([1, 2]), "not a safetensors file"),
        (lambda data: safetensors.numpy.save({"w": np.ones(2)}), "did not write it"),
        (lambda data: with_version(data, 4), "format version 4.*Upgrade"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
    ],
)
def test_a_bad_file_gets_a_clear_error(tmp_path, spoil, message):
    (tmp_path / "file").write_bytes(spoil(VERSION_1.read_bytes()))
    with pytest.raises(ValueError, match=message):
        rr.load(tmp_path / "file")


def test_missing_paths_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such file"):
        rr.load(tmp_path / "nothing")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        rr.save(tmp_path / "nowhere" / "file", 1)
    with pytest.raises(IsADirectoryError, match="is a folder"):
        rr.load(tmp_path)


def test_losing_digits_on_loading_warns():
    with jax.enable_x64(False), pytest.warns(UserWarning, match="jax_enable_x64"):
        assert rr.load(VERSION_1)["fit"].model.w.dtype == np.float32
