"""`python -m nbdist JOIN_FILE`, which torchrun runs on each node."""

import argparse

from ._launch.cluster import relay

parser = argparse.ArgumentParser("torchrun ... -m nbdist", description="Lend this node to a notebook's world.")
parser.add_argument("join_file", help="the file that %%distributed start --launcher torchrun --join-file wrote")
relay.under_torchrun(parser.parse_args().join_file)
