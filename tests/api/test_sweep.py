import json
import os
import shutil
import signal
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
from support import NO_GPU

import nbdist
from nbdist._session import shared

TRIAL = """
import os, nbdist
scale, tags = 10, {"a", "b", "c"}
def trial(config):
    if rank == 0:
        print(config["x"], file=open("calls", "a"), flush=True)
    if rank == 1 and os.path.exists(flag := f"trouble-{config['x']}"):
        exec(open(flag).read())
    torch.distributed.barrier()
    print("ran", sorted(config), len(tags)); nbdist.report(step=0, x=config["x"])
    return {"y": torch.tensor(float(config["x"] * scale + rank)), "ranks": world_size}
"""


@pytest.fixture
def sweep(main, make_world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(TRIAL)

    def run(*xs, **options):
        Path("calls").write_text("")
        configs = [x if isinstance(x, dict) else {"x": x} for x in xs]
        records = nbdist.sweep(main["trial"], configs, **{"folder": "out", "n": 2, "device": "cpu"} | options)
        return records, list(map(int, Path("calls").read_text().split()))

    return run


def test_a_sweep_in_a_notebook(kernel, tmp_path):
    cell = kernel.run(
        f"{TRIAL}table = nbdist.sweep(trial, [{{'x': 1}}, {{'x': 2, '_world': {{'n': 3}}}}], folder='{tmp_path}', n=2)\ntable"
    )
    assert "Sweep: 2 of 2 configs" in cell.text and "<th>y</th>" in cell.html and "ran ['x']" in cell.text
    assert kernel.value("table.to_pandas()[['x', 'y', 'ranks']].values.tolist()") == [[1, 10.5, 2], [2, 21, 3]]
    assert "Also running" not in kernel.run("%distributed status").text


def test_failures_are_recorded_and_only_they_run_again(sweep):
    Path("trouble-2").write_text("1 / 0")
    Path("trouble-3").write_text("os.abort()")
    records, calls = sweep(1, 2, 3, 4)
    assert calls == [1, 2, 3, 4] and [type(one.error) for one in records] == [
        type(None),
        nbdist.RankError,
        nbdist.RankCrashed,
        type(None),
    ]
    assert "ZeroDivisionError" in json.loads(zipfile.ZipFile(records[1].path).read("record.json"))["error"]
    for flag in Path().glob("trouble-*"):
        flag.unlink()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        again, calls = sweep(4, 3, 2, 1)
    assert (
        calls == [3, 2] and [one.results[1]["y"].item() for one in again] == [41, 31, 21, 11] and not shared.all_open()
    )
    assert (again[3].results.outputs, again[3].results.metrics, again[3].seconds) == (
        records[0].results.outputs,
        records[0].results.metrics,
        records[0].seconds,
    )
    assert sweep(1, n=1)[1] == [1]


def test_a_changed_function_or_value_is_a_warning(sweep, main):
    sweep(1)
    main("scale = 11")
    with pytest.warns(UserWarning, match="`scale` changed"):
        assert sweep(1)[1] == []
    main(TRIAL.replace("* scale", "/ scale"))
    with pytest.warns(UserWarning, match="`fn`.* changed"):
        sweep(1)


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data.replace(b"ranks", b"rinks", 3)])
def test_a_damaged_record_is_named_and_redone(sweep, damage):
    (record, _), _ = sweep(1, 2)
    record.path.write_bytes(damage(record.path.read_bytes()))
    with pytest.warns(UserWarning, match=f"{record.path.name} is damaged"):
        assert sweep(1, 2)[1] == [1]


def test_a_killed_sweep_resumes_without_a_warning(tmp_path):
    script = f"import torch{TRIAL}print(len(nbdist.sweep(trial, [dict(x=x) for x in (1, 2, 3)], folder='out', n=2)))"
    (tmp_path / "trouble-2").write_text(
        "import psutil; os.remove('trouble-2'); psutil.Process().parent().parent().kill()"
    )
    command = [sys.executable, "-W", "error::UserWarning", "-c", script]
    codes = [subprocess.run(command, cwd=tmp_path, env=os.environ | NO_GPU).returncode for _ in range(2)]
    calls = (tmp_path / "calls").read_text().split()
    assert codes == [-signal.SIGKILL, 0] and calls.count("1") == 1 and calls[-2:] == ["2", "3"]


def test_profiles_are_stored(sweep):
    (record,), _ = sweep(1, profile=True)
    assert any(
        event["name"] == "gloo:barrier"
        for event in json.loads(zipfile.ZipFile(record.path).read("trace.json"))["traceEvents"]
    )


@pytest.mark.parametrize(
    ("config", "complaint"), [({"x": object()}, r"config\['x'\]"), ({"x": 2, "_world": {"n": 0}}, "ranks")]
)
def test_a_bad_config_is_refused_before_any_runs(sweep, config, complaint):
    with pytest.raises(ValueError, match=complaint):
        sweep(1, config)
    assert Path("calls").read_text() == ""


@pytest.mark.filterwarnings("ignore:.*changed since")
def test_a_folder_of_format_1_opens(sweep):
    shutil.copytree(Path(__file__).parents[1] / "data/sweep-1", "out")
    (record,), calls = sweep(7)
    assert calls == [] and torch.equal(record.results[1]["y"], torch.tensor(71.0))
    assert record.results.outputs[0].stdout == "ran ['x'] 3\n" and record.results.metrics[1] == [{"step": 0, "x": 7}]


def test_a_newer_format_is_left_alone(sweep):
    (record,), _ = sweep(1)
    with zipfile.ZipFile(record.path, "w") as archive:
        archive.writestr("record.json", '{"version": 3}')
    with pytest.raises(ValueError, match="newer nbdist"):
        sweep(1)


OPTIMIZERS = """
import collections, dataclasses
Adam, SGD = (dataclasses.make_dataclass(name, ["lr"]) for name in ("Adam", "SGD"))
Lion, Muon = (collections.namedtuple(name, "lr") for name in ("Lion", "Muon"))
Adam.__module__ = SGD.__module__ = "__main__"
def kind(config):
    return type(config["opt"]).__name__
"""


@pytest.fixture
def kinds(main, make_world, tmp_path):
    """Sweeps over optimizers, and gives the name of the class that made each record."""
    main(OPTIMIZERS)

    def run(optimizers):
        configs = [{"opt": optimizer} for optimizer in main[optimizers]]
        records = nbdist.sweep(main["kind"], configs, folder=tmp_path / "out", n=1, device="cpu")
        return [record.results[0] for record in records]

    return run


def test_configs_that_differ_only_in_a_class_have_a_record_each(kinds):
    optimizers = "[Adam(0.1), SGD(0.1), {'lr': 0.1}, Lion(0.1), Muon(0.1), (0.1,)]"
    assert kinds(optimizers) == kinds(optimizers) == ["Adam", "SGD", "dict", "Lion", "Muon", "tuple"]


@pytest.mark.filterwarnings("ignore:.*changed since")
@pytest.mark.parametrize("alone_at_first", [True, False])
def test_a_record_of_format_1_never_serves_two_classes(kinds, tmp_path, alone_at_first):
    shutil.copytree(Path(__file__).parents[1] / "data/sweep-1-dataclass", tmp_path / "out")
    (old,) = (tmp_path / "out").iterdir()
    stored = old.read_bytes()
    if alone_at_first:
        with pytest.warns(UserWarning, match=r"taken for {'opt': Adam\(lr=0.1\)}"):
            assert kinds("[Adam(0.1)]") == ["Adam, as stored"]
        assert kinds("[SGD(0.1), Adam(0.1)]") == ["SGD", "Adam, as stored"]
    else:
        with pytest.warns(UserWarning, match="fits several configs"):
            assert kinds("[SGD(0.1), Adam(0.1)]") == ["SGD", "Adam"]
    assert old.read_bytes() == stored
