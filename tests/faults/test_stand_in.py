"""The fault table, the chaos test and the doctor, on a stand-in for NCCL. `tests/stand_in` says how that acts.

The tests are those of the other files, with another `backend`. They stand together so that one supervisor serves all.
"""

# ruff: noqa: F401

from pathlib import Path

import pytest
from test_chaos import test_random_faults_cost_no_training_and_leak_nothing
from test_crashes import test_a_dead_rank_is_replaced, test_every_rank_dies_at_once
from test_faults import (
    test_a_timeout_shows_each_stack,
    test_deadlocks_and_mismatches,
    test_one_rank_fails_while_the_others_wait,
)
from test_nccl import (
    test_a_cut_collective_inside_a_step_leaves_it_half_done,
    test_a_first_use_that_a_peer_never_makes_costs_nothing,
    test_a_killed_ddp_rank_costs_no_step_of_its_cell,
    test_a_link_that_is_in_use_waits_on_the_gpu_and_names_its_line,
    test_a_timeout_frees_a_rank_that_waits_on_its_gpu,
    test_first_uses_that_match_go_through,
    test_without_the_wait_the_error_warns_of_the_weights,
)
from test_repair import test_an_error_in_every_ranks_backward_pass_is_mended_too, trio
from test_repair import test_training_resumes_bit_for_bit as resume_bit_for_bit

from nbdist._session import doctor


@pytest.fixture
def backend():
    return {"device": "cuda", "backend": "nccl", "env": {"PYTHONPATH": str(Path(__file__).parents[1] / "stand_in")}}


pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.long
@pytest.mark.parametrize("wrapper", ["ddp", "bucket views", "comm hook", "fsdp", "flat"])
def test_training_resumes_bit_for_bit(trio, wrapper):  # noqa: F811
    resume_bit_for_bit(trio, wrapper)


def test_the_doctor_passes(main, backend):
    report, healthy = doctor.examine(backend | {"n": 2})
    assert healthy and "NCCL stand-in" in report, report
