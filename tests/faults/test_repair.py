"""After a fault in mid-step, training goes on bit for bit as if there had been none."""

import pytest
from support import on, says_intact

import nbdist

pytestmark = pytest.mark.usefixtures("backend")

SETUP = """
import copy, functools
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

fault = None

def trip(where):
    if fault == where and rank == 1:
        raise ValueError(where)

class Tripwire(torch.autograd.Function):
    forward = staticmethod(lambda context, x: (trip("forward"), x.clone())[1])
    backward = staticmethod(lambda context, gradient: (trip("backward"), gradient)[1])

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.c, self.a, self.b = nn.Linear(24, 3), nn.Linear(6, 24), nn.Linear(24, 24)
    def forward(self, x):
        return self.c(self.b(torch.compiler.disable(Tripwire.apply)(self.a(x).tanh())).tanh())

blank = Net()

class Trainer:
    def __init__(self, wrap):
        self.model, self.steps = wrap(copy.deepcopy(blank).to(device)), 0
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01, foreach=False)
    def train(self, steps):
        for _ in range(steps):
            x = torch.rand(4, 6, generator=torch.Generator().manual_seed(100 * self.steps + rank)).to(device)
            loss = self.model(x).square().sum()
            trip("between")
            loss.backward()
            trip("step")
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.steps += 1

def ddp(net, **options):
    return DDP(net, bucket_cap_mb=0.001, **options)

def hooked(net):
    group = dist.new_group()
    model = ddp(net, process_group=group)
    model.register_comm_hook(group, default_hooks.fp16_compress_hook)
    return model

def fsdp(net):
    for module in (net.a, net.b, net):
        fully_shard(module)
    return net

def fsdp1(net, **options):
    layers = torch.distributed.fsdp.wrap.ModuleWrapPolicy({nn.Linear})
    return torch.distributed.fsdp.FullyShardedDataParallel(net, device_id=device, auto_wrap_policy=layers, **options)

def tensor_parallel(net):
    plan = {"b": ColwiseParallel(), "c": RowwiseParallel()}
    return parallelize_module(net, init_device_mesh(device.type, (world_size,)), plan)
"""

WRAPPERS = {
    "ddp": "ddp",
    "default buckets": "DDP",
    "static graph": "functools.partial(ddp, static_graph=True)",
    "bucket views": "functools.partial(ddp, gradient_as_bucket_view=True, find_unused_parameters=True)",
    "comm hook": "hooked",
    "compiled": "lambda net: torch.compile(DDP(net), backend='aot_eager')",
    "fsdp": "fsdp",
    "flat": "fsdp1",
    "flat with views": "functools.partial(fsdp1, use_orig_params=True)",
}


@pytest.fixture
def trio(main, make_world):
    main(SETUP)
    return make_world(3)  # with more than two, the order of additions matters


def assert_twins(world):
    hurt, twin = on(world, "hurt.model, twin.model")[0]
    for (name, one), other in zip(hurt.state_dict().items(), twin.state_dict().values(), strict=True):
        assert one.equal(other), name


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_training_resumes_bit_for_bit(trio, wrapper):
    on(trio, f"wrap = {WRAPPERS[wrapper]}; twin = Trainer(wrap); twin.train(6); hurt = Trainer(wrap)")
    # DDP's first iterations each differ from the next, so there are faults in every one of them.
    schedule = [["backward", "between"], ["between", "forward"], ["backward"], ["forward", "backward", "between"]]
    for step, faults in enumerate(schedule):
        for where in [] if (wrapper, step) == ("static graph", 1) else faults:  # a documented limit
            with pytest.raises(nbdist.RankError, match=f"rank 1 raised ValueError: {where}") as caught:
                on(trio, f"fault = '{where}'; hurt.train(1)")
            assert says_intact(caught.value) and "differ" not in str(caught.value), caught.value
        on(trio, "fault = None; hurt.train(1)")
    on(trio, "hurt.train(2)")
    if wrapper.startswith("flat"):  # FSDP1 cannot be pulled
        assert all(on(trio, "all(map(torch.equal, hurt.model.parameters(), twin.model.parameters()))"))
    else:
        assert_twins(trio)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_an_error_in_every_ranks_backward_pass_is_mended_too(trio, wrapper):
    on(trio, f"twin, hurt = Trainer({wrapper}), Trainer({wrapper}); twin.train(4); hurt.train(2)")
    with pytest.raises(nbdist.RankError, match="ranks 0-2 raised"):
        on(trio, "def trip(where): assert where != 'backward'\nhurt.train(1)")
    on(trio, "def trip(where): pass\nhurt.train(2)")
    assert_twins(trio)


def test_meshes_dtensors_and_every_holder_of_a_group_go_on_working(trio):
    holders = """
        import collections, types
        group = dist.new_group([0, 1, 2])
        class Slotted:
            __slots__ = ("group",)
        slotted = Slotted(); slotted.group = group
        def closure(group):
            return lambda: group
        getters = [closure(group), lambda g=group: g, functools.partial(lambda g: g, group), functools.partial(lambda g: g, g=group)]
        nested, keyed, plain, method = ([(1, (group,))], {group: 1}, types.SimpleNamespace(group=group), group.allreduce)
        mesh = init_device_mesh(device.type, (3, 1), mesh_dim_names=("a", "b"))
        sharded = distribute_tensor(torch.arange(6.0), mesh["a"], [Shard(0)])
        twin, hurt = Trainer(tensor_parallel), Trainer(tensor_parallel); twin.train(2); hurt.train(1)
        gather = torch.compile(lambda d: d.full_tensor() * 2, backend="aot_eager"); gather(sharded)
    """
    on(trio, holders)
    with pytest.raises(nbdist.RankError):
        on(trio, "fault = 'forward'; hurt.train(1)")
    use = """
        fault, t = None, torch.ones(1); hurt.train(1)
        for one in [group, slotted.group, *(get() for get in getters), nested[0][1][0], *keyed, plain.group, mesh.get_group("a")]:
            dist.all_reduce(t, group=one)
        method([t]).wait()
        t.item(), sharded.full_tensor().sum().item(), gather(sharded).sum().item()
    """
    assert on(trio, use) == [(3**11, 15, 30)] * 3
    assert_twins(trio)


def test_replicas_that_only_some_ranks_stepped_are_brought_in_step(trio):
    on(trio, "twin, hurt = Trainer(ddp), Trainer(ddp); twin.train(5); hurt.train(2)")
    with pytest.raises(nbdist.RankError, match=r"On rank 1, `hurt` was brought in step"):
        on(trio, "fault = 'step'; hurt.train(2)")
    on(trio, "fault, hurt.steps = None, 3; hurt.train(2)")
    assert_twins(trio)


def test_a_proxy_that_warns_or_raises_is_left_alone(trio, capsys):
    on(trio, "import types, weakref; dead = weakref.proxy(set()); holder = types.SimpleNamespace(dead=dead)")
    on(trio, "unnamed = [ddp(Net().to(device))]")  # so that every variable is searched for its name
    with pytest.raises(nbdist.RankError, match=r"rebuilt\. All variables are intact"):
        on(trio, "rank == 1 and 1 / 0; dist.barrier()")
    assert on(trio, "len(unnamed)") == [1] * 3 and "Warning" not in "".join(capsys.readouterr())


def test_survivors_models_work_with_a_rebuilt_one_on_the_new_rank(trio):
    on(trio, "hurt = Trainer(ddp); hurt.train(2); before = hurt.model.module.a.weight.clone()")
    with pytest.raises(nbdist.RankCrashed):
        on(trio, "import os; rank == 2 and os._exit(1); hurt.train(1)")
    same = on(
        trio,
        "model = DDP(hurt.model.module if rank < 2 else Net().to(device)); model(torch.ones(6, device=device)).sum().backward(); model",
    )
    assert same[2].a.weight.equal(trio.pull("before", 0)[0])


def test_a_mesh_stays_on_gloo_where_there_is_cuda(main, make_world):
    """As with more ranks than GPUs. torch 2.10 would give the mesh NCCL."""
    main(SETUP)
    world = make_world(2, device="cpu", backend="gloo")
    source = """
        from unittest.mock import patch
        with patch("torch.cuda.is_available", return_value=True):
            mesh = init_device_mesh("cpu", (world_size,))
        net = fully_shard(Net(), mesh=mesh)
        net(torch.ones(6)).sum().backward()
        dist.get_backend(mesh.get_group())
    """
    assert on(world, source) == ["gloo", "gloo"]
