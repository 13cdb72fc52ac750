import histories
import pytest

SEEDS = [
    seed if kind in ("zero", "fsdp") else pytest.param(seed, marks=pytest.mark.long)
    for seed, kind in enumerate(histories.KINDS)
]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_history_ends_as_its_undisturbed_twin(main, seed):
    histories.run(seed, main, events=3 if histories.KINDS[seed] == "trainer" else 9)
