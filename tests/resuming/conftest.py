import pytest
from long_runs import LongRun


@pytest.fixture
def run(tmp_path):
    return LongRun(tmp_path)
