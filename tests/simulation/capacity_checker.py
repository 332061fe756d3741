"""Compares the ledger's capacity with the truth about the Nodes that change."""

from tests.simulation.checker import require
from tests.simulation.loop import START
from tests.simulation.world import DEVICE, GPU

_RECORDED_BY = 15


def check_capacity(world, books, skew, *, faultless):
    """Without faults every second must be right, and after any faults the last one."""
    end = books.through - START
    require(not (faultless and books.capacity_gaps), "a gap in capacity without a fault")
    for name in ("node-1", "node-2"):
        changes = world.nodes[name]
        held = [(uid, each) for uid, each in books.capacity if each.job == name]
        own = [each for uid, each in held if uid.partition("#")[0] == name]
        for second in range(_RECORDED_BY, end, 3) if faultless else [end - 1]:
            if any(abs(change.at - second) <= skew + 1 for change in changes):
                continue
            state = next(each.value for each in reversed(changes) if each.at <= second)
            is_down = state.cordoned or not state.ready
            found = _gpus(own, second, "capacity"), _gpus(own, second, "unavailable")
            require(found == (state.gpus, state.gpus * is_down), f"{name} at {second}: {found}")
            # Each GPU that a pod is billed for leaves the Node's unavailable ones, or is extra.
            pods = {uid for uid, life in world.lives.items() if life.node == name}
            billed = [each for uid, each in books.holdings if uid in pods]
            theirs = [each for uid, each in held if uid in pods]
            placed = _gpus(billed, second, "allocated") - _gpus(theirs, second, "overcommitted")
            taken = -_gpus(theirs, second, "unavailable")
            require(taken == placed * is_down, f"{name} at {second}: pods take {taken} of {placed}")


def _gpus(holdings, second, basis):
    """A claim takes the same cards as a request."""
    return sum(
        (each.resources.get(GPU, 0) + each.resources.get(DEVICE, 0)) / 10**9
        for each in holdings
        if each.account.basis == basis and each.start <= START + second < each.end
    )
