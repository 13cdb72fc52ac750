import night_chaos
import pytest


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("kind", "seed"),
    [pytest.param("ddp", 0, marks=pytest.mark.long), pytest.param("fsdp", 2, marks=pytest.mark.long), ("mesh", 1)],
)
def test_a_night_of_accidents_costs_no_training_and_leaves_nothing(main, tmp_path, kind, seed):
    night_chaos.run(tmp_path, kind, accidents=8, seed=seed)
