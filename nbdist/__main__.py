"""`python -m nbdist doctor`, and `python -m nbdist JOIN_FILE`, which torchrun runs on each node."""

import argparse
import os
import sys

if sys.argv[1:2] == ["doctor"] and "TORCHELASTIC_RUN_ID" not in os.environ:  # a join file may have that name
    from ._base.errors import BadOption, Explained
    from ._magics import arguments, verbs

    try:
        verbs.VERBS["doctor"](arguments.line_parser().parse_args(sys.argv[1:]))
    except (BadOption, Explained) as error:
        sys.exit(f"nbdist: {error}")
else:
    from ._launch.cluster import relay

    parser = argparse.ArgumentParser(
        "torchrun ... -m nbdist",
        description="Lend this node to a notebook's world.",
        epilog="To try this machine, run python -m nbdist doctor.",
    )
    parser.add_argument("join_file", help="the file that %%distributed start --launcher torchrun --join-file wrote")
    relay.under_torchrun(parser.parse_args().join_file)
