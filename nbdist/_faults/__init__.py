"""Watching a cell, naming what went wrong, and repairing it.

A rank that raises, dies or skips a collective leaves the others waiting for ever. This package notices that, frees
them, and makes the world fit for the next cell. It works in three phases, all on the world's thread in the notebook.

1. While the cell runs, `watch` probes every rank a few times a second, and fills a `cell_record`. Its parts share the
   state in `running_cell`:

       answers to probes -> `stalls`: does a rank wait? -> `deadlocks`: can its wait ever end? -> `unblocking` cuts it
       Ctrl-C, the timeout, or a stranger on our GPUs (`intruders`) -> `stopping` interrupts, and at last kills
       `live_status` shows who waits for whom, and the errors so far

2. Once the cell is over, `unmatched` looks for an operation that some ranks issued and others did not.
3. After any fault, `repair` replaces the dead ranks, makes the process groups again, and has `replicas` reset the
   models. `error_messages` turns the record into one exception, with `crashes` explaining the deaths.

On a rank, `rank_failures` describes an exception. `rank_replicas` answers the repair's questions about the models,
from what `rank_families` (DDP models), `rank_gradients` and `rank_steps` have noted during the cell.

To *cut* a rank is to shut down its groups' sockets, so that its collective raises. That fails the cell, so the rule
behind every decision here is that slow is not stuck: a rank is cut only if nothing that still runs could free it.

| To change                                | Edit                                                                     |
| ---------------------------------------- | ------------------------------------------------------------------------ |
| how a waiting rank is recognised         | `stalls.is_waiting`, or `RunningCell.position`                           |
| which waits are hopeless                 | `deadlocks.need` and `deadlocks.stuck`                                   |
| how long a suspect is given, or its cure | `unblocking`                                                             |
| what an interrupt or the timeout does    | `stopping.decide`                                                        |
| what the user is told                    | a field of `CellRecord`, and a branch of `error_messages._explain`       |

`stalls`, `deadlocks` and `stopping.decide` are pure functions, with table tests in `tests/quick`.
"""
