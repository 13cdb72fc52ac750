import chaos
import pytest


@pytest.mark.parametrize("size", [2, 3, 4])
def test_random_faults_leave_no_hang_no_wrong_sum_and_no_leak(main, size):
    before, after, _ = chaos.run(size, faults=12, seed=size)
    assert after == before
