from functools import partial

import pytest

from jaxrl_recover.bounds import sequential_test


@pytest.fixture
def no_rare_search(monkeypatch):
    """For a test that is not about rare outcomes, since the search for them takes a second."""
    settings = partial(sequential_test.SequentialSettings, search_steps=0)
    monkeypatch.setattr(sequential_test, "SequentialSettings", settings)
