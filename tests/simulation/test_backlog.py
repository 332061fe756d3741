"""The collector's backlog, while the log is down and the API server drops its history."""

from collections import Counter
from dataclasses import replace

import msgspec
import pytest

from queueledger.collector import outbox
from queueledger.collector.restore_detector import RestoreDetector
from queueledger.domain.accounting.events import GapEvent, ListingEvent, read_event
from tests.simulation.accounting import Scenario
from tests.simulation.loop import START


class Churning(Scenario):
    """One pod a second from 10 s to 90 s, each held for 10 s."""

    def __init__(self, *, bound=outbox.MAX_BACKLOG_BYTES, **options):
        super().__init__(**options)
        self.limits = {"MAX_BACKLOG_BYTES": bound, "BATCH_BYTES": 2000}
        self.pods = []
        for second in range(10, 90):
            self.at(second + 0.2, self._create)

    def _create(self):
        name = f"pod-{len(self.pods)}"
        self.pods.append(pod := self.world.create("pods", "a", name, gpus=1, node="node-1"))
        deleted = replace(pod, deleted=pod.created + 10, grace=0)
        self.at(self.loop.now + 10, lambda: self.world.write(deleted, remove=True))

    async def _main(self):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.limits.items():
                patch.setattr(outbox, name, value)
            return await super()._main()

    def terminate_collector(self):
        """As SIGTERM does: it may still write while it stops."""
        self._processes[-1]._task.cancel()

    def unbilled(self):
        return [pod.created for pod in self.pods if not self.billed(pod)]

    def inexact(self):
        exact = (self.billed(pod) == [(pod.created, pod.created + 10, "a")] for pod in self.pods)
        return [pod.created for pod, is_exact in zip(self.pods, exact, strict=True) if not is_exact]

    def events(self):
        return [read_event(entry.payload) for entries in self.log.entries for entry in entries]

    def repeats(self):
        return [id for id, count in Counter(each.id for each in self.events()).items() if count > 1]

    def pod_lists(self):
        """When the pods were listed, in seconds of the run."""
        listings = (each for each in self.events() if type(each) is ListingEvent)
        return sorted({int(e.time.timestamp()) - START for e in listings if e.data.kind == "Pod"})


class DetectorWithoutCopy(RestoreDetector):
    """As after an upgrade from a version that left no checkpoint on the Lease."""

    checkpoint = b""


def test_an_outage_of_the_log_leaves_no_gap():
    run = Churning()
    run.at(15, run.log_outage, 80)
    run.at(50.5, run.api.compact)
    run.play()
    assert (run.inexact(), run.books.gaps, run.repeats()) == ([], [], [])


def test_a_batch_whose_acknowledgement_was_lost_is_not_written_again():
    run = Churning()
    for second in range(15, 80, 5):
        run.at(second, run.lose_answers, 0)
    run.play()
    assert (run.inexact(), run.books.gaps, run.repeats()) == ([], [], [])


def test_commits_that_a_failover_lost_are_written_again():
    run, replica = Churning(), {}

    def stop_replicating():
        replica.update(checkpoint=run.log.checkpoint, entries=list(map(list, run.log.entries)))

    def fail_over():
        vars(run.log).update(replica)
        run.log_outage(60)

    run.at(11, stop_replicating)
    run.at(19, fail_over)
    run.at(50.5, run.api.compact)
    run.play()
    assert (run.inexact(), run.books.gaps, run.repeats()) == ([], [], [])


def test_the_backlog_outlives_a_failure_of_the_watches():
    run = Churning()
    run.at(15, run.log_outage, 80)
    run.at(40.5, run.api.compact)
    run.at(60.5, lambda: run.api.objects["leases"].clear())
    run.play()
    assert len(run.pod_lists()) == 2
    assert run.unbilled() == []


def test_a_full_backlog_pauses_the_watches_and_what_it_holds_is_billed():
    run = Churning(bound=30_000)
    run.at(15, run.log_outage, 80)
    run.at(94, run.api.compact)
    run.play()
    lost = run.unbilled()
    assert 30 < lost[0] < 80
    [(start, end)] = {gap for gap in run.books.gaps if gap[0] - START <= lost[0] < gap[1] - START}
    assert all(start <= START + second < end for second in lost)


def test_a_stopping_collector_writes_its_backlog():
    run = Churning()
    run.at(15, run.log_outage, 45)
    run.at(50.5, run.api.compact)
    run.at(60, run.terminate_collector)
    run.at(64, run.start_collector)
    run.play()
    assert (run.unbilled(), run.pod_lists(), run.repeats()) == ([], [0], [])


def test_a_leader_that_starts_while_the_log_is_down_loses_nothing():
    run = Churning()
    run.at(20, run.log_outage, 75)
    run.at(21, run.crash, 12)
    run.at(50.5, run.api.compact)
    run.play()
    assert (run.unbilled(), run.pod_lists()) == ([], [0])
    gaps = [each.data for each in run.events() if type(each) is GapEvent]
    assert gaps
    assert all(gap.replayed for gap in gaps)


def test_without_a_copy_of_the_checkpoint_it_goes_back_if_the_history_is_there():
    run = Churning(detector=DetectorWithoutCopy)
    run.at(20, run.log_outage, 50)
    run.at(21, run.crash, 25)
    run.play()
    assert (run.unbilled(), run.pod_lists()) == ([], [0])


def test_without_a_copy_or_the_history_it_loses_only_the_time_before_its_start():
    run = Churning(detector=DetectorWithoutCopy)
    run.at(20, run.log_outage, 75)
    run.at(21, run.crash, 25)
    run.at(60.5, run.api.compact)
    run.play()
    [_, listed] = run.pod_lists()
    assert listed < 50
    assert max(run.unbilled()) == listed - 10


def test_a_deposed_leaders_backlog_is_not_written_after_its_successors_events():
    run = Churning()
    run.at(15, run.log_outage, 30)
    run.at(40, lambda: run._processes[0].pause(25))
    run.at(40, run.api.delayed.append, (40, 65))
    run.at(50, run.start_collector)
    run.play()
    assert run.unbilled() == []
    assert len({each.epoch for each in run.events()}) > 1
    for entries in run.log.entries:
        epochs = [int(msgspec.json.decode(entry.payload)["epoch"]) for entry in entries]
        assert epochs == sorted(epochs)
