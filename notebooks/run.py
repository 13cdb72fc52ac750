"""Run a notebook without a browser, and print what its cells show. With --save, keep the outputs in the file."""

import argparse
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def show(cell: nbformat.NotebookNode, **_: object) -> None:
    for output in cell.outputs:
        if output.output_type == "error":
            print(f"{output.ename}: {output.evalue}", flush=True)
        elif text := (output.get("text") or output.get("data", {}).get("text/plain", "")).strip():
            print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path)
    parser.add_argument("--save", action="store_true")
    given = parser.parse_args()
    notebook = nbformat.read(given.notebook, as_version=4)
    options = {"on_cell_executed": show, "record_timing": False, "store_widget_state": False}
    with tempfile.TemporaryDirectory() as folder:  # for the files that a lesson writes
        client = NotebookClient(notebook, resources={"metadata": {"path": folder}}, **options)
        client.create_kernel_manager().transport = "ipc"
        client.km.ip = f"{folder}/.kernel"
        client.execute()
    if given.save:
        nbformat.write(notebook, given.notebook)


if __name__ == "__main__":
    main()
