import chaos
import pytest


@pytest.mark.parametrize("size", [2, 3, 4])
def test_random_faults_cost_no_training_and_leak_nothing(main, size, backend):
    before, after, _ = chaos.run(size, faults=12, seed=size, **backend)
    assert after == before
