import chaos
import pytest


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.long), 3, pytest.param(4, marks=pytest.mark.long)])
def test_random_faults_cost_no_training_and_leak_nothing(main, size, backend):
    before, after, _ = chaos.run(size, faults=12, seed=size, **backend)
    assert after == before
