"""Pods' GPU activity, from the metrics of NVIDIA's DCGM exporter.

Prometheus does the summing, so an answer has two numbers for each pod.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from queueledger.domain.activity.hourly_sums import PodKey, PodSamples
from queueledger.gpu_activity.prometheus import Series

STEP_SECONDS = 30
"""The exporter's default interval."""
DELAY_SECONDS = 60
"""A query runs this far behind its own time, so that it can see whether scrapes went on."""

_DEVICE = "UUID, gpu, GPU_I_ID"
_POD = "owner_namespace, owner_pod, per_process"
_BLANK = 10_000
"""DCGM marks a missing value with a huge number."""


def activity_query(matchers: Sequence[str], seconds: int) -> str:
    """The sum and the count of each pod's samples in the `seconds` before `DELAY_SECONDS` ago."""

    def valid(metric: str, *more: str) -> str:
        series = f"{metric}{{{','.join((*matchers, *more))}}}"
        recent, then = f"{series}[{STEP_SECONDS + DELAY_SECONDS}s]", f"offset {DELAY_SECONDS}s"
        # Prometheus would carry a value through five minutes without scrapes. Here one counts for
        # its own step, and for later steps only if the next scrape follows soon.
        return (
            f"({series} {then} >= 0 and last_over_time({recent} {then}) < {_BLANK}"
            f" and last_over_time({recent}))"
        )

    def first_of(*choices: str) -> str:
        return f"({f' or on ({_DEVICE}) '.join(choices)})"

    # Version 4.9 of the exporter renamed both metrics. MIG instances have only the second.
    whole = 'GPU_I_ID=""'
    utilization = first_of(
        valid("DCGM_FI_DEV_GPU_UTIL_RATIO", whole), f"{valid('DCGM_FI_DEV_GPU_UTIL', whole)} / 100"
    )
    # Where the exporter measures each pod of a shared card, it sets both of these labels.
    joined = f'label_join({utilization}, "per_process_ids", "/", "pod_uid", "vgpu")'
    series = first_of(
        f'label_replace({joined}, "per_process", "true", "per_process_ids", ".+/.+")',
        valid("DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO"),
        valid("DCGM_FI_PROF_GR_ENGINE_ACTIVE"),
    )
    # Prometheus renames either label if the target has it too. Overwriting the target's own
    # could make two series equal, which is an error.
    for label in ("namespace", "pod"):
        for source in (label, f"exported_{label}"):
            series = f'label_replace({series}, "owner_{label}", "$1", "{source}", "(.+)")'
    # One value for each pod and device, however many scrapers or containers report it.
    devices = f"clamp_max(avg by ({_POD}, {_DEVICE}) ({series}), 1)"
    # A second short, since a range includes its start in Prometheus 2 and not in 3.
    samples = f"{devices}[{seconds - 1}s:{STEP_SECONDS}s]"
    return " or ".join(
        f'label_replace(sum by ({_POD}) ({name}_over_time({samples})), "figure", "{name}", "", "")'
        for name in ("sum", "count")
    )


def samples_by_pod(answer: Iterable[Series]) -> dict[PodKey, PodSamples]:
    figures: dict[str, dict[PodKey, float]] = defaultdict(lambda: defaultdict(float))
    per_process = set()
    for series in answer:
        labels = series.metric
        pod = labels.get("owner_namespace", ""), labels.get("owner_pod", "")
        figures[labels.get("figure", "")][pod] += series.value[1]
        if "per_process" in labels:
            per_process.add(pod)
    sums = figures["sum"]
    return {
        pod: PodSamples(count * STEP_SECONDS, sums[pod] / count, pod in per_process)
        for pod, count in figures["count"].items()
        if count > 0 and pod in sums and 0 <= sums[pod] <= count
    }
