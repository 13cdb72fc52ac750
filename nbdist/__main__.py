"""The `nbdist` command, and `python -m nbdist JOIN_FILE`, which torchrun runs on each node."""

import argparse
import os
import sys


def main() -> None:
    words = sys.argv[1:]
    # A join file may have the name of a command, so it is torchrun's variable that decides.
    is_under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and "NBDIST_RANK_PID" not in os.environ
    if not is_under_torchrun and not (words and _is_path(words[0])):
        from ._shell import commands

        commands.main()
        return

    from ._launch.cluster import relay

    parser = argparse.ArgumentParser("torchrun ... -m nbdist", description="Lend this node to a notebook's world.")
    parser.add_argument("join_file", help="the file that %%distributed start --launcher torchrun --join-file wrote")
    relay.under_torchrun(parser.parse_args().join_file)


def _is_path(word: str) -> bool:
    if word in _COMMANDS:
        return False
    return "." in word or os.sep in word or os.path.isfile(word)


_COMMANDS = ("list", "start", "status", "log", "exec", "save", "stop", "doctor")

if __name__ == "__main__":
    main()
