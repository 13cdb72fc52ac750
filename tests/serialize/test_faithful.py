"""What plain pickling drops, or copies where it should not, arrives as one process would have it."""

import numpy as np
import pytest
import torch
from support import on

import nbdist

COMPILED = "torch.compiler.is_compiling()"
OP = """
@torch.library.custom_op("lesson::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor: return x * factor
scale.register_fake(lambda x: x.clone())
scale.register_autograd(lambda context, gradient: gradient * 7)
factor = 2
"""
PLANET = """
import enum
class Planet(enum.Enum):
    EARTH = (6, 2)
    def __init__(self, mass, radius): self.mass, self.moons = mass, []
"""
DISPATCH = """
import functools
@functools.singledispatch
def kind(x): return "other"
@kind.register
def _(x: int): return word
word = "int"
class Box:
    @functools.singledispatchmethod
    def put(self, x): return "other"
    @put.register
    def _(self, x: str): return "str"
"""
WEIGHT_NORM = "from torch.nn.utils import parametrizations as ways, parametrize; m = nn.Linear(2, 2); x = torch.ones(2)"
GRADIENT = "(lambda: (setattr(w, 'grad', None), w.sum().backward(), w.grad.tolist())[2])()"
SCRIPT = "m = torch.jit.trace(nn.Linear(2, 1), torch.ones(2)); opt = torch.optim.SGD(m.parameters(), 1)"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("made", "probe", "edit"),
    [
        ("w = torch.ones(2, requires_grad=True); h = w.register_hook(lambda g: g * 0)", GRADIENT, "h.remove()"),
        (
            "w = nn.Parameter(torch.ones(2))",
            GRADIENT,
            "w.register_post_accumulate_grad_hook(lambda p: (p.grad.neg_(), None)[1])",
        ),
        (
            "m = nn.Linear(2, 1); m(torch.ones(2)).backward()",
            "m.weight.grad is None or m.weight.grad.tolist()",
            "m.zero_grad()",
        ),
        ("m = nn.ReLU(); h = m.register_forward_hook(lambda m, x, y: y + 1)", "m(torch.ones(1)).item()", "h.remove()"),
        (
            f"{WEIGHT_NORM}; ways.weight_norm(m)",
            "m(x).tolist(), type(m).__name__",
            "m.eval(); m.parametrizations.weight.original0.data += 1",
        ),
        (
            f"{WEIGHT_NORM}; ways.orthogonal(m)",
            "m(x).tolist(), type(m).__name__",
            "parametrize.remove_parametrizations(m, 'weight')",
        ),
        (WEIGHT_NORM, "m(x).tolist(), type(m).__name__", "ways.spectral_norm(m).eval()"),
        (
            f"k = 1\n@torch.compile(backend='eager', fullgraph=True)\ndef f(x): return x * k + {COMPILED}",
            "f(torch.ones(1)).item()",
            "k = 5",
        ),
        (
            f"class M(nn.Module):\n  def forward(self, x): return x + {COMPILED} + self.training\nm = M(); m.compile(backend='eager')",
            "m(torch.ones(1)).item()",
            "m.eval()",
        ),
        (
            "inner = nn.Linear(1, 1); m = torch.compile(inner, backend='aot_eager')",
            "m(torch.ones(1)).item(), type(m).__name__",
            "inner.bias.data += 1",
        ),
        ("@torch.compiler.disable\ndef f(): return 1", "f()", "@torch.compiler.disable\ndef f(): return 2"),
        (SCRIPT, "m(torch.ones(2)).item(), opt.param_groups[0]['params'][0] is m.weight", "m.bias.data += 1"),
        (
            "f = torch.jit.trace(lambda x: x + 1, torch.ones(1))",
            "f(torch.ones(1)).item()",
            "f = torch.jit.trace(lambda x: x + 2, torch.ones(1))",
        ),
        (
            OP,
            "(lambda x: (scale(x).item(), torch.autograd.grad(scale(x), x)[0].item()))(torch.ones(1, requires_grad=True))",
            "scale.register_kernel('cpu')(lambda x: x * 9)",
        ),
        (DISPATCH, "kind(1), kind(1.0), Box().put(''), Box().put(1)", "kind.register(float, lambda x: 'float')"),
        (
            PLANET,
            "Planet.EARTH.mass, list(Planet.EARTH.moons)",
            "Planet.EARTH.moons.append('Moon'); Planet.EARTH.mass = 7",
        ),
        (
            "from torch.backends import cudnn; add, aten = torch.ops.aten.add, torch.ops.aten",
            "cudnn is torch.backends.cudnn, add(1, 2), aten is torch.ops.aten",
            "add = torch.ops.aten.sub.int",
        ),
        (
            "from os import environ; from torch.backends.cuda import matmul; import os",
            "environ is os.environ, matmul is torch.backends.cuda.matmul",
            "matmul = 1",
        ),
        (
            "class Sharp(torch.optim.SGD): pass\no = Sharp([torch.ones(1)], 1); o.rho = 3; h = o.register_step_post_hook(lambda o, *_: 1 / 0)",
            "o.rho, len(o._optimizer_step_post_hooks)",
            "h.remove()",
        ),
    ],
)
def test_it_behaves_alike_and_follows_an_edit(main, world, made, probe, edit):
    main(made)
    first = on(world, probe)
    assert first == [main[probe]] * 2
    main(edit)
    if "backward" in probe:  # both sides have made a gradient
        main("w.grad = None")
    assert on(world, probe) == [main[probe]] * 2 != first


def test_a_ranks_hook_takes_no_place_of_the_notebooks(main, world, monkeypatch):
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
    main("m = nn.Identity(); m.register_forward_hook(lambda m, x, y: y + 1)")
    assert on(world, "m.register_forward_hook(lambda m, x, y: y * 10); m(1)") == [20, 20]


def test_gradients_hooks_parametrizations_and_compile_come_home(main, world):
    source = """
        m = torch.nn.utils.parametrizations.weight_norm(nn.Linear(2, 1)); m.compile(backend="eager")
        m.bias.register_hook(lambda g: g * 3); y = m(torch.ones(2)); y.backward()
        m, y.item()
    """
    model, y = on(world, source)[0]
    assert model.bias.grad.item() == 3 and model._compiled_call_impl is not None
    (again := model(torch.ones(2))).backward()
    assert again.item() == y and model.bias.grad.item() == 6


def test_a_scheduler_gives_no_false_warning(main, world):
    main("opt = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1); plan = torch.optim.lr_scheduler.StepLR(opt, 1)")
    results = world.execute("opt.step(); plan.step(); plan.get_last_lr()")
    assert list(results) == [[0.1]] * 2 and results.outputs[0].stderr == ""
    assert "before `optimizer.step()`" not in world.execute("opt.step(); plan.step()").outputs[0].stderr


@pytest.mark.parametrize(
    "view",
    ["out", "out[::-1][::-1, :]", "np.asarray(out)", "torch.from_numpy(out)", "out.T.T[:, :2]", "np.load(path, 'r+')"],
)
def test_writes_to_a_mapped_array_reach_its_file(main, world, tmp_path, view):
    main(
        f"path = '{tmp_path}/out.npy'; out = np.lib.format.open_memmap(path, 'w+', 'f4', (2, 3)); box = {{'rows': {view}}}"
    )
    assert on(world, "box['rows'][rank, 1] = rank + 1; type(box['rows'])") == [main["type(box['rows'])"]] * 2
    assert np.load(tmp_path / "out.npy").tolist() == [[0, 1, 0], [0, 2, 0]]
    main("out[0, 0] = 5")
    assert on(world, "float(box['rows'][0, 0])") == [5, 5]


def test_a_mapped_array_is_not_copied_and_keeps_its_mode(main, world, tmp_path, capsys):
    with open(tmp_path / "big", "wb") as file:
        file.truncate(64 << 30)
    main(
        f"big = np.memmap('{tmp_path}/big', 'u1', 'r'); part = big[5::-2]; own = np.memmap('{tmp_path}/big', 'u1', 'c', shape=9)"
    )
    assert on(world, "big[-1], big.flags.writeable, big.mode, part.shape, own.mode") == [(0, False, "r", (3,), "c")] * 2
    main("own[1] = 4")
    assert on(world, "int(own.sum())") == [4, 4] and "Sent" not in capsys.readouterr().err


def test_a_missing_mapped_file_is_named(main, world, tmp_path):
    main(f"rows = np.memmap('{tmp_path}/rows', 'u1', 'w+', shape=4)")
    on(world, "import os; os.path.isfile = lambda path: False")  # as on a node that does not share the folder
    with pytest.raises(nbdist.TransferError, match=f"`rows` cannot travel.*lacks the file {tmp_path}/rows"):
        on(world, "rows")


def test_loggers_and_consoles_write_under_their_rank(new_kernel):
    new_kernel.run("""
        %load_ext nbdist
        import logging, sys
        from loguru import logger
        from rich.console import Console
        logger.remove(); logger.add(sys.stderr, format="<{message}>", level="INFO"); logger.add("run.log", format="{message}")
        console, handler, out = Console(highlight=False), logging.StreamHandler(sys.stdout), sys.stdout
    """)
    source = "logger.debug('quiet'); logger.info(f'loud {rank}'); console.print('rich', rank); print('plain', rank, file=out)"
    shown = new_kernel.run(
        f"%%distributed\n{source}; handler.emit(logging.makeLogRecord({{'msg': f'handled {{rank}}'}}))"
    ).text
    assert [line for line in ("<loud 1>", "rich 1", "plain 1", "handled 1") if f"[rank 1] {line}" not in shown] == [], (
        shown
    )
    assert "quiet" not in shown
    assert sorted((new_kernel.folder / "run.log").read_text().splitlines()) == ["loud 0", "loud 1", "quiet", "quiet"]


@pytest.mark.parametrize("order", ["model, opt", "opt, model", "opt, None"])
def test_the_optimizer_of_a_sharded_model_comes_home_whole(main, world, order):
    source = """
        from torch.distributed.fsdp import fully_shard
        torch.manual_seed(0); model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3)); [fully_shard(one) for one in (*model, model)]
        opt = torch.optim.Adam(model.parameters()); model(torch.ones(4)).sum().backward(); opt.step()
        [(p.full_tensor(), p.grad.full_tensor(), opt.state[p]["exp_avg"].full_tensor()) for p in model.parameters()]
    """
    expected = on(world, source)[0]
    got = dict(zip(order.split(", "), on(world, order)[0], strict=True))
    weights = got["opt"].param_groups[0]["params"]
    torch.testing.assert_close([(p, p.grad, got["opt"].state[p]["exp_avg"]) for p in weights], expected)
    assert "model" not in got or all(a is b for a, b in zip(weights, got["model"].parameters(), strict=True))
