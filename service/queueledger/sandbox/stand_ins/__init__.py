"""Small imitations of the parts of a cluster that the sandbox cannot run for real."""

from queueledger.domain.scheduling.state import GROUP_NAME
from queueledger.sandbox.stand_ins.garbage_collector import StandInGarbageCollector
from queueledger.sandbox.stand_ins.jobs import StandInJobController
from queueledger.sandbox.stand_ins.kubelet import EXIT_CODE, RUN_SECONDS, StandInKubelet
from queueledger.sandbox.stand_ins.queues import StandInQueueController
from queueledger.sandbox.stand_ins.roles import StandInRoleAggregator
from queueledger.sandbox.stand_ins.scheduler import StandInScheduler

__all__ = [
    "EXIT_CODE",
    "GROUP_NAME",
    "RUN_SECONDS",
    "StandInGarbageCollector",
    "StandInJobController",
    "StandInKubelet",
    "StandInQueueController",
    "StandInRoleAggregator",
    "StandInScheduler",
]
