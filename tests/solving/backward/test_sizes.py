import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl_recover.solving.backward.features import Features
from jaxrl_recover.solving.backward.pilot import Pilot
from jaxrl_recover.solving.backward.sizes import Request, batch_size, plan_sizes

VIEW = Features((0, 1), (), (), 0, False, np.zeros(0), np.zeros(2), np.ones(2))


@settings(max_examples=300)
@given(st.integers(1, 2000), st.integers(1, 300), st.floats(0, 6), st.tuples(*[st.booleans()] * 3))
def test_any_budget_from_the_stated_least_is_enough(horizon, options, exponent, kind):
    try:
        batch_size(Request(horizon, options, 2, 1, None, None))
    except ValueError as error:
        least = int(str(error).split()[5].replace(",", ""))
    request = Request(horizon, options, 2, int(least * 10**exponent), None, None)
    noisy, clocked, stationary = kind
    found = Pilot(noisy, clocked, stationary and not clocked and horizon >= 8, False, VIEW)
    sizes = plan_sizes(request, batch_size(request), found)
    assert min(sizes.draws) >= 1 and sizes.samples * options <= request.budget
