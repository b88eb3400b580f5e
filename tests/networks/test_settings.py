"""A heuristic can be switched off by its field, and the fit then shows what it was for."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.networks.data import NetworkData
from jaxrl_recover.networks.descent import conjugate_descent
from jaxrl_recover.networks.pipeline import PipelineOptions, run_pipeline
from jaxrl_recover.networks.settings import DescentSettings, NetworkSettings, PipelineSettings
from tests.recovery.shared import FAMILY, TRUTH, X, Y
from tests.support import KEY, gaussian, predict


def data_with(y, **settings):
    whitening = FAMILY.preconditioner(jnp.asarray(X)).whitening
    return NetworkData(X, y, whitening, TRUTH.act, NetworkSettings(**settings))


def test_the_descent_stops_at_its_limit():
    start = rr.Network(TRUTH.v, TRUTH.w + 0.1 * gaussian(1, 3, 6))
    solution = conjugate_descent(data_with(Y, descent=DescentSettings(max_steps=2)), start, False)
    assert solution.steps == 2 and not solution.converged


@pytest.mark.slow
def test_without_rounds_of_deflation_a_faint_unit_is_missed():
    y = predict(rr.Network(TRUTH.v * np.array([1, 1, 1e-4]), TRUTH.w), X)

    def error(**settings):
        data = data_with(y, pipeline=PipelineSettings(**settings))
        return run_pipeline(KEY, data, PipelineOptions(3, False, 3), 1e-10, None).error

    assert error() < 1e-10 < 1e-6 < error(extra_rounds=-2)
