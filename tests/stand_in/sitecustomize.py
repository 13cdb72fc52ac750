"""With this folder on PYTHONPATH, the machine seems to have GPUs, and NCCL ranks run on the stand-in."""

import importlib
import os
import sys
from dataclasses import replace

from nbdist._base import after_import


def report_gpus(hardware):
    hardware.find_accelerators = lambda: hardware.Accelerators(gpus=4, nccl=True)


def prepare_ranks(main):
    sys.path.append(os.path.dirname(__file__))  # The supervisor has taken on the notebook's path.
    import nccl_stand_in

    importlib.import_module("torch._dynamo")  # With GPUs each rank would import it, which only makes the tests slow.
    serve = main.serve

    def serve_on_the_stand_in(boot, stack_dump):
        nccl_stand_in.install()
        serve(replace(boot, device="cpu"), stack_dump)

    main.serve = serve_on_the_stand_in


after_import.call("nbdist._environment.hardware", "stand-in", report_gpus)
after_import.call("nbdist._rank.main", "stand-in", prepare_ranks)
