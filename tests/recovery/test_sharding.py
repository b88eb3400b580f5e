import math
import re

import numpy as np
import pytest

import jaxrl_recover as rr
from tests.processes import run_pair, run_processes
from tests.recovery.sharded import COUNT, DIM, problems, summary
from tests.support import KEY, relative_error

pytestmark = pytest.mark.slow

STATUSES = {"exact": rr.Status.EXACT, "noisy": rr.Status.NOISY}


@pytest.fixture(scope="module")
def one_device():
    return {name: summary(run(KEY, x=x, y=y), x) for name, (run, x, y) in problems().items()}


@pytest.fixture(scope="module")
def four_devices(tmp_path_factory):
    return run_processes("tests.recovery.sharded", tmp_path_factory.mktemp("devices"), [])[0]


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    return run_pair("tests.recovery.sharded", tmp_path_factory.mktemp("processes"))


def check_agreement(found, one_device):
    for name, status in STATUSES.items():
        assert found[name]["status"] == one_device[name]["status"] == status
        assert relative_error(found[name]["predictions"], one_device[name]["predictions"]) < 1e-12
        np.testing.assert_allclose(found[name]["stderr"], one_device[name]["stderr"], rtol=1e-8)
    assert relative_error(found["exact"]["predictions"], problems()["exact"][2]) < 1e-12


def test_four_devices_agree_with_one(four_devices, one_device):
    check_agreement(four_devices, one_device)


def test_two_processes_agree_with_one_device(two_processes, one_device):
    for found in two_processes:
        check_agreement(found, one_device)


def test_every_process_refuses_a_nan_that_one_of_them_holds(two_processes):
    assert all("x must be finite" in found["refusal"] for found in two_processes)


def test_a_chosen_mesh_with_a_start_and_unsharded_labels(four_devices):
    found, x = four_devices["chosen mesh"], problems()["noisy"][1]
    assert found["status"] == rr.Status.EXACT
    assert relative_error(found["predictions"], x @ np.arange(DIM)) < 1e-12


@pytest.mark.parametrize("name", STATUSES)
def test_no_device_holds_all_the_inputs(four_devices, name):
    hlo = four_devices[name]["hlo"]
    shapes = {tuple(map(int, text.split(","))) for text in re.findall(r"f64\[([\d,]+)\]", hlo)}
    assert (COUNT // 4, DIM) in shapes
    # A median needs one number from every row.
    assert all(math.prod(shape) == COUNT for shape in shapes if COUNT in shape)
    assert (COUNT * DIM,) not in shapes
