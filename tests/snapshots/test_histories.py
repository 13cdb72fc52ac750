import histories
import pytest


@pytest.mark.parametrize("seed", range(len(histories.KINDS)))
def test_a_random_history_ends_as_its_undisturbed_twin(main, seed):
    histories.run(seed, main, events=3 if histories.KINDS[seed] == "trainer" else 9)
