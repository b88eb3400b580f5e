import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.sweeping import program
from tests.processes import run_pair
from tests.sweeping.spread import run


@pytest.mark.slow
def test_two_processes_share_what_is_left_and_both_get_all_of_it(tmp_path, monkeypatch):
    def fragile(operations, constants, arrays):
        if arrays[1][0] >= 5:
            raise OSError("lost")
        return solve_chunk(operations, constants, arrays)

    solve_chunk, expected = program.solve_chunk, run()
    monkeypatch.setattr(program, "solve_chunk", fragile)
    monkeypatch.setattr(program, "host_threads", lambda device: 1)  # So that they come in order.
    with pytest.raises(OSError, match="lost"):  # Only the second process will know of these five.
        run(chunk=1, checkpoint=tmp_path / "run.1")

    found = run_pair("tests.sweeping.distributed", tmp_path)
    assert [it["solved"] for it in found] == [[*range(5, 23, 2)], [*range(6, 23, 2)]]
    assert [it["searches"] for it in found] == [2, 1]
    for it in found:
        np.testing.assert_array_equal(it["values"], expected)
        assert (it["returns"].tolist(), it["actions"].tolist()) == ([-1, 0, -1], [-1, 0, 1])
        assert "same problems, but one has other arguments" in it["refusal"]
    assert rr.load(tmp_path / "run")["stages"].tolist() == [2] * 23
    np.testing.assert_array_equal(run(checkpoint=tmp_path / "run"), expected)
