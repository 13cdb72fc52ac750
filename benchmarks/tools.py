"""The same work, as a user of each tool would write it. Every cell checks its result."""

from dataclasses import dataclass

COUNT = 256 << 17  # float64 elements in 256 MiB
ALL_REDUCE = "t = torch.tensor(dist.get_rank() + 1.0); dist.all_reduce(t); assert t.item() == 10"
_JOIN = "import torch, torch.distributed as dist; dist.init_process_group('gloo'"


@dataclass(frozen=True)
class Tool:
    start: tuple[str, ...]  # up to the first all_reduce
    trivial: str
    send: str  # the notebook's `sent`, which each rank then reads
    forget: str
    make: str  # `made`, on rank 0
    fetch: str  # and read it


MAKE = f"import numpy as np; made = np.ones({COUNT})"
TOOLS = {
    "nbdist": Tool(
        start=("%load_ext nbdist", f"%%distributed -n 4\n{ALL_REDUCE}"),
        trivial="%%distributed\nx = 1",
        send=f"%%distributed\nassert sent.sum() == {COUNT}",
        forget="%%distributed\ndel sent",
        make=f"%%distributed --ranks 0\n{MAKE}",
        fetch=f"import nbdist; got = nbdist.current().pull('made', 0)[0]; assert got.sum() == {COUNT}",
    ),
    "ipyparallel": Tool(
        start=(
            "import ipyparallel as ipp, os; client = ipp.Cluster(n=4).start_and_connect_sync()\n"
            "view = client[:]; view.block = True; view.activate(); view.scatter('rank', range(4), flatten=True)",
            f"%%px\n{_JOIN}, 'tcp://127.0.0.1:29500', rank=rank, world_size=4); {ALL_REDUCE}",
        ),
        trivial="%%px\nx = 1",
        send=f"view.push({{'sent': sent}}); view.execute('assert sent.sum() == {COUNT}');",
        forget="view.execute('del sent'); client.purge_everything(); view.results.clear()",
        make=f"client[0].execute({MAKE!r}, block=True);",
        fetch=f"got = client[0].pull('made', block=True); assert got.sum() == {COUNT}",
    ),
    "Monarch": Tool(
        start=(
            """
            from monarch.actor import Actor, endpoint, this_host
            from monarch.spmd import setup_torch_elastic_env
            class Rank(Actor):
                def __init__(self): self.names = {}
                @endpoint
                def run(self, source, **values): self.names.update(values); exec(source, self.names)
                @endpoint
                def get(self, name): return self.names[name]
            processes = this_host().spawn_procs(per_host={'gpus': 4})
            setup_torch_elastic_env(processes, '127.0.0.1', 29500)
            ranks = processes.spawn('ranks', Rank); first = ranks.slice(gpus=0)
            """,
            f'ranks.run.call("{_JOIN}); {ALL_REDUCE}").get();',
        ),
        trivial="ranks.run.call('x = 1').get();",
        send=f"ranks.run.call('assert sent.sum() == {COUNT}', sent=sent).get();",
        forget="ranks.run.call('del sent').get();",
        make=f"first.run.call_one({MAKE!r}).get();",
        fetch=f"got = first.get.call_one('made').get(); assert got.sum() == {COUNT}",
    ),
}
