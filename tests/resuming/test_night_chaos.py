import night_chaos
import pytest


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("kind", "seed"),
    [pytest.param("ddp", 0, marks=pytest.mark.long), ("fsdp", 2), pytest.param("mesh", 1, marks=pytest.mark.long)],
)
def test_a_night_of_accidents_costs_no_training_and_leaves_nothing(main, tmp_path, kind, seed):
    night_chaos.run(tmp_path, kind, accidents=6, seed=seed)
