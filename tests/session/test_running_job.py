import re

import pytest

TRAIN = """
    %%distributed -n 2 --background
    import os
    from torch.distributed.fsdp import fully_shard
    net = {}
    optimizer, stop, steps = torch.optim.SGD(net.parameters(), 1), torch.zeros(1), 0
    while not stop:
        optimizer.zero_grad(); net(torch.ones(1)).sum().backward(); steps += 1; optimizer.step()
        rank or nbdist.report(loss=1)
        stop += os.path.exists("enough"); dist.all_reduce(stop)
"""


@pytest.mark.parametrize("wrapped", ["nn.parallel.DistributedDataParallel(model)", "fully_shard(model)"])
def test_looks_are_answered_while_training_goes_on(kernel, wrapped):
    (enough := kernel.folder / "enough").unlink(missing_ok=True)
    kernel.run("import nbdist; model = nn.Linear(1, 2, bias=False); model.weight.data.zero_();")
    kernel.run(TRAIN.format(wrapped))
    for _ in range(3):
        step = int(
            re.search(r"runs, at optimizer step ([\d,]+)", kernel.run("%%distributed --pull model").text)[1].replace(
                ",", ""
            )
        )
        assert kernel.value("model.weight.tolist()") == [[-step]] * 2
    assert len(set(kernel.value("list(nbdist.current().pull('steps'))"))) == 1
    assert "differ" not in kernel.run("%distributed compare net").text
    assert "2 parameters" in kernel.run("%distributed show net").text
    assert re.search(r"optimizer +0-1 +SGD", kernel.run("%distributed who").text)
    assert "NameError" in kernel.fail("%distributed show absent").traceback
    assert "no variable `absent`" in kernel.fail("%%distributed --pull absent").traceback
    enough.touch()
    kernel.run("%distributed wait")
    kernel.run("%%distributed --pull model,steps")
    assert kernel.value("model.weight.tolist() == [[-steps]] * 2") and kernel.value("steps") > step


def test_what_waits_says_so_and_an_interrupt_ends_only_that(kernel, gate):
    kernel.run(f"%%distributed --background\nopened = rank or open('{gate}').read()")
    waiters = ["%%distributed\nran = 1", "%distributed compare 1", "%distributed wait", "%distributed save unsaved"]
    for source in [*waiters, "import nbdist; nbdist.current().execute('ran = 1')"]:
        cell = kernel.start(source)
        kernel.wait(lambda: cell.has_sent("Waiting for"))  # noqa: B023
        assert "Cell In[" in cell.text
        kernel.manager.interrupt_kernel()
        assert kernel.finish(cell).error["ename"] == "KeyboardInterrupt" and cell.text == ""
    cell = kernel.start("%%distributed --pull opened")
    kernel.wait(lambda: cell.has_sent("Waiting for the next optimizer step"))
    gate.write_text("yes")
    assert kernel.finish(cell).error is None and kernel.value("opened") == "yes"
    assert kernel.ranks("'ran' in globals()") == [False, False]
