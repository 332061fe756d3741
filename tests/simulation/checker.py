"""Compares the ledger with the truth, second by second, by docs/reference/guarantees.md.

It shares no logic with the product.
"""

from collections import Counter, defaultdict
from math import ceil

from queueledger.domain.instants import FOREVER
from tests.simulation.loop import START
from tests.simulation.world import DEVICE, GPU, MISSING_QUEUE, NODE_CLASSES

WATCH_SECONDS = 5
PATIENCE = WATCH_SECONDS + 8
_BASES = {"pods": "allocated", "podgroups": "reserved", "namespacequeues": "guaranteed"}


class ViolationError(AssertionError):
    pass


def require(condition, complaint):
    if not condition:
        raise ViolationError(complaint)


def _merged(stretches, join=0):
    merged = []
    for start, end in sorted(stretches):
        if merged and start <= merged[-1][1] + join:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged


def _real_queues(group):
    """In a queue that does not exist, a PodGroup is charged to the last one that did."""
    timeline = []
    for change in group.owner:
        is_missing = change.value == MISSING_QUEUE
        timeline.append(change._replace(value=timeline[-1].value) if is_missing else change)
    return timeline


class Checker:
    """`delayed` is when delivery was held up, and `seen` the writes that reached the log."""

    def __init__(self, world, books, *, since, skew, delayed, seen, final):
        self._world, self._books, self._skew, self._seen = world, books, skew, seen
        self._since, self._end, self._final = since, books.through - START, final
        self._delayed = _merged(delayed, 0.2)
        self._gaps = _merged((start - START, end - START) for start, end in books.gaps)
        self._in_gap = {second for start, end in self._gaps for second in range(start, end)}
        self._groups = world.by_name("podgroups")
        self._billed = defaultdict(lambda: [None] * self._end)
        self._devices = defaultdict(lambda: [0] * self._end)
        self.tally = Counter()

    def check(self):
        self._read_books()
        families, sharers = defaultdict(list), defaultdict(list)
        for life in self._world.lives.values():
            if life.first.plural == "namespacequeues":
                families[life.home].append(life)
            elif life.first.plural in ("pods", "podgroups"):
                self._check_holder(life)
                if life.first.claim:
                    sharers[life.first.namespace, life.first.claim].append(life)
                else:
                    require(
                        not any(self._devices[life.first.uid]), f"{life.first.uid} has no claim"
                    )
        for pods in sharers.values():
            self._check_claim(pods)
        for family in families.values():
            self._check_guarantees(family)
        return self.tally

    def _read_books(self):
        require(not self._books.quarantine, f"quarantined: {self._books.quarantine}")
        summed = Counter()
        for _, held in (*self._books.holdings, *self._books.capacity):
            for resource, amount in held.resources.items():
                summed[held.account, resource] += amount * (held.end - held.start)
        for uid, held in self._books.holdings:
            account, life = held.account, self._world.lives[uid.partition("#")[0]]
            start, end = max(held.start - START, 0), min(held.end - START, self._end)
            if start >= end:
                continue
            place = account.basis, account.namespace_uid, account.node_class
            true_place = _BASES[life.first.plural], life.home, NODE_CLASSES.get(life.node, "")
            # Within the skew of the watermark, a Namespace may be yet to arrive.
            require(place == true_place or not self._final, f"{uid} is filed under {place}")
            billed = self._billed[life.first.uid]
            require(not any(billed[start:end]), f"{uid} is billed twice within {start}..{end}")
            gpus = held.resources.get(GPU, 0) / 10**9 * (4 if life.node == "hami" else 1)
            devices = held.resources.get(DEVICE, 0) / 10**9
            self._devices[life.first.uid][start:end] = [devices] * (end - start)
            billed[start:end] = [(gpus, account.tenant, account.queue)] * (end - start)
            if account.origin == "estimated" and held.end != FOREVER and self._final:
                if life.node == "slow":  # Its clock says that it ended before it began.
                    continue
                near = {end + offset for offset in range(-self._skew - 1, self._skew + 1)}
                require(near & self._in_gap or end < self._since, f"{uid}: an estimate, no gap")
        require(summed == self._books.rolled_up, "the rollups differ from the holdings")

    def _check_holder(self, life):
        is_pod = life.first.plural == "pods"
        group = self._group_of(life) if is_pod else life
        home = self._world.lives[life.home]
        queues = self._seconds(_real_queues(group)) if group else ["(none)"] * self._end
        if is_pod and group:
            queues[: group.first.created] = ["(none)"] * min(group.first.created, self._end)
        holds, gpus = self._seconds(life.holds, 0), self._seconds(life.gpus)
        truths = zip(holds, gpus, self._seconds(home.owner), queues, strict=True)
        for second, (billed, truth) in enumerate(
            zip(self._billed[life.first.uid], truths, strict=True)
        ):
            if second < self._since or not (billed or truth[0]):
                continue
            if billed == (truth[1:] if truth[0] else None):
                self.tally["exact"] += 1
                continue
            self.tally["in a gap" if second in self._in_gap else "within the bounds"] += 1
            amount, tenant, queue = billed or (0, None, None)
            what = f"{life.first.uid} at {second}: billed {billed}, truth {truth}"
            self._check_amount(amount, self._amounts(life, second), second, what)
            if billed:
                require(tenant in self._allowed(home, home.owner, second), f"wrong tenant: {what}")
                if not (is_pod and self._group_is_in_doubt(life, group)):
                    require(queue in self._queues(life, group, second), f"wrong queue: {what}")

    def _check_claim(self, pods):
        """While any pod of one claim holds it, its devices are on exactly one of their bills."""
        bills = [self._devices[pod.first.uid] for pod in pods]
        rows = [(p, self._seconds(p.holds, 0), self._seconds(p.claims)) for p in pods if p.claims]
        for second in range(self._since, self._end):
            billed = [each[second] for each in bills if each[second]]
            truth = max((holds[second] * devices[second] for _, holds, devices in rows), default=0)
            if not (billed or truth):
                continue
            if billed == [truth]:
                self.tally["claimed"] += 1
                continue
            what = f"the claim of {pods[0].first.uid} at {second}: billed {billed}, truth {truth}"
            # Within the bounds, one pod's end may overlap the start of another with other devices.
            certain, doubtful = set(), []
            for pod, _, devices in rows:
                holds = self._allowed(pod, pod.holds, second, 0)
                if holds == {1}:
                    certain.add(devices[second])
                elif len(holds) > 1:
                    doubtful.append(max(self._within_bounds(pod, pod.claims, second)))
            least = max(certain, default=0)
            self._check_amount(sum(billed), range(least, least + sum(doubtful) + 1), second, what)

    def _check_amount(self, amount, allowed, second, what):
        require(amount <= max(allowed), f"overcharged: {what}")
        require(amount in allowed or second in self._in_gap, f"lost outside a gap: {what}")

    def _check_guarantees(self, family):
        """Each child is charged its grant, and their parent what is left of its own."""
        home = self._world.lives[family[0].home]
        tenants = self._seconds(home.owner)
        rows = [
            (
                life.first.name == "team",
                self._seconds(life.holds, 0),
                self._seconds(life.gpus),
                self._billed[life.first.uid],
                f"{life.first.namespace}/{life.first.name}",
            )
            for life in family
        ]
        for second in range(max(self._since, family[0].first.created - self._skew), self._end):
            taken = sum(holds[second] * gpus[second] for top, holds, gpus, *_ in rows if not top)
            billed, truth = [], []
            for top, holds, gpus, ledger, name in rows:
                own = max(holds[second] * gpus[second] - top * taken, 0)
                truth.append((own, tenants[second], name) if own else None)
                billed.append(ledger[second])
            if billed == truth:
                continue
            what = f"guarantees of {home.first.uid} at {second}: billed {billed}, truth {truth}"
            amounts = [self._amounts(life, second) for life in family]
            is_plain = second not in self._in_gap and all(len(each) == 1 for each in amounts)
            shares = [[each and each[::2] for each in side] for side in (billed, truth)]
            require(not is_plain or shares[0] == shares[1], f"wrong shares: {what}")
            least, most = (
                max(
                    sum(pick(a) for a, row in zip(amounts, rows, strict=True) if row[0] == top)
                    for top in (True, False)
                )
                for pick in (min, max)
            )
            total = sum(each[0] for each in billed if each)
            self._check_amount(total, range(least, most + 1), second, what)
            allowed = self._allowed(home, home.owner, second)
            require({each[1] for each in billed if each} <= allowed, f"wrong tenant: {what}")

    def _seconds(self, timeline, before=None):
        values = [timeline[0].value if before is None else before] * self._end
        for change in timeline:
            if (at := int(change.at)) < self._end:
                values[at:] = [change.value] * (self._end - at)
        return values

    def _amounts(self, life, second):
        holds = self._allowed(life, life.holds, second, 0)
        return {held * gpus for held in holds for gpus in self._allowed(life, life.gpus, second)}

    def _within_bounds(self, life, timeline, second, before=None):
        """The true value, and any that the stated bounds let the ledger show in its place."""
        previous = timeline[0].value if before is None else before
        allowed, current = set(), -1
        for index, change in enumerate(timeline):
            at = int(change.at)
            late = self._lateness(change.at)
            if late and change.dated and not self._is_unseen(life, timeline, index):
                late = 0
            if at - self._skew <= second < at + late + self._skew:
                allowed |= {previous, change.value}
            if at <= second:
                current = index
            previous = change.value
        first = timeline[0].value if before is None else before
        allowed.add(timeline[current].value if current >= 0 else first)
        return allowed

    def _allowed(self, life, timeline, second, before=None):
        allowed = self._within_bounds(life, timeline, second, before)
        if second in self._in_gap or (self._skew and second + self._skew in self._in_gap):
            # What was done and undone again within one gap left no trace.
            for index, change in enumerate(timeline):
                if change.value in allowed and self._is_unseen(life, timeline, index):
                    ends = timeline[index + 1].at if timeline[index + 1 :] else FOREVER
                    is_current = change.at - self._skew - 1 < second < ends + self._skew
                    if is_current and self._may_precede(second, change.at):
                        allowed |= {later.value for later in timeline[index:]}
        return allowed

    def _is_unseen(self, life, timeline, index):
        until = timeline[index + 1].write if timeline[index + 1 :] else float("inf")
        return not any(timeline[index].write <= n < until for n in self._seen[life.first.uid])

    def _lateness(self, at):
        for start, end in self._delayed:
            if start - 0.1 <= at <= end + 0.1:
                return min(ceil(end + 0.2) - int(at), PATIENCE)
        return 0

    def _binding(self, pod):
        return next((change.write for change in pod.holds if change.value), FOREVER)

    def _binding_was_seen(self, pod):
        return self._binding(pod) in self._seen[pod.first.uid] and not self._world.restored

    def _namesakes(self, pod):
        """The PodGroups of the name that the pod gave when it was bound."""
        names = [change.value for change in pod.owner if change.write <= self._binding(pod)]
        return self._groups[pod.first.namespace, names[-1]]

    def _group_of(self, pod):
        """Of those in the pod's life, the last to appear before its binding, else the first."""
        born, gone = pod.holds[0].at, min(pod.removals, default=FOREVER)
        groups = [
            group
            for group in self._namesakes(pod)
            if min(group.removals, default=FOREVER) > born and group.holds[0].at < gone
        ]
        earlier = [group for group in groups if group.holds[0].write < self._binding(pod)]
        return earlier[-1] if earlier else next(iter(groups), None)

    def _queues(self, holder, group, second):
        if group is None:
            return {"(none)"}
        bound = next((int(change.at) for change in holder.holds if change.value), FOREVER)
        if holder is group or not max(bound, second) < group.first.created:
            return self._queues_of_group(group, second)
        # The pod was bound before its PodGroup existed, unless a kubelet's stamp hides that.
        if self._binding_was_seen(holder) or holder.stamped < group.first.created:
            return {"(none)"}
        return {"(none)", *self._queues_of_group(group, second)}

    def _queues_of_group(self, group, second):
        timeline = _real_queues(group)
        unseen = any(self._is_unseen(group, timeline, index) for index in range(len(timeline)))
        if unseen:
            return {change.value for change in group.owner}
        # From its creation, a PodGroup is in the queue that it had when first seen.
        sighted = [c.value for c in timeline if self._may_precede(c.at, timeline[0].at)]
        early = sighted if second < timeline[0].at else ()
        return {*early, *self._allowed(group, timeline, second)}

    def _group_is_in_doubt(self, pod, group):
        """Whether what was seen leaves open which PodGroup the pod was bound in."""
        namesakes = self._namesakes(pod)
        born = pod.holds[0].at
        bound = next((change.at for change in pod.holds if change.value), FOREVER)
        # A pod that was created with its node comes to look as if bound at the kubelet's stamp.
        stamped = 0 if self._binding_was_seen(pod) or not pod.first.node else pod.stamped
        return (
            any(abs(each.holds[0].at - bound) <= self._skew + 1 for each in namesakes[1:])
            or any(bound < each.holds[0].at < stamped + 1 for each in namesakes[1:])
            or (len(pod.owner) > 1 and not self._binding_was_seen(pod))
            or (group and not self._seen[group.first.uid])
            or (group and not self._final and group.first.created >= self._end - self._skew)
            or any(
                any(self._may_precede(born, gone) for gone in each.removals)
                or any(self._may_precede(each.holds[0].at, gone) for gone in pod.removals)
                or (self._world.restored and bool(each.removals or pod.removals))
                for each in namesakes
            )
        )

    def _may_precede(self, moment, change):
        """Whether `moment` lies between a change and the time at which it may have been seen."""
        at = int(change)
        ends = [end for start, end in self._gaps if start - self._skew <= at <= end + self._skew]
        seen = max([at + self._lateness(change), *ends])
        return at - self._skew <= int(moment) <= seen + self._skew
