"""Decides whether the places at which ranks have paused fit together.

They do if each collective was issued by all its members or by none, and if all that was sent has been received. Then a
snapshot needs nothing that is on its way between ranks. Iterations are not compared, since the ranks' loops may differ.
"""

from collections import Counter
from collections.abc import Mapping

from .._protocol.traffic import Traffic


def behind(traffic: Mapping[int, Traffic]) -> set[int]:
    """Return the ranks that have yet to match something that another rank has issued."""
    return _behind_in_collectives(traffic) | _behind_in_transfers(traffic)


def _behind_in_collectives(traffic: Mapping[int, Traffic]) -> set[int]:
    found = set()
    for lane in {lane for own in traffic.values() for lane in own.issued}:
        counts = {rank: traffic[rank].issued.get(lane, 0) for rank in lane.members if rank in traffic}
        found |= {rank for rank, count in counts.items() if count < max(counts.values())}
    return found


def _behind_in_transfers(traffic: Mapping[int, Traffic]) -> set[int]:
    """A receive may take from any rank, so all that goes to one target is counted together."""
    surplus: Counter[int] = Counter()
    found = set()
    for own in traffic.values():
        for route, count in own.sent.items():
            surplus[route.target] += count
        for route, count in own.received.items():
            surplus[route.target] -= count
            source = route.source
            if source is not None and source in traffic and count > traffic[source].sent.get(route, 0):
                found.add(source)
    for target, count in surplus.items():
        if count > 0:
            found.add(target)
        elif count < 0:
            found |= _possible_senders(traffic[target], target)
    return found


def _possible_senders(own: Traffic, target: int) -> set[int]:
    open_routes = [route for route in own.received if route.source is None]
    return {member for route in open_routes for member in route.members} - {target}
