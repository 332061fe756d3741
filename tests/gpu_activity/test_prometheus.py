"""Used hours from a real Prometheus that scrapes known values. `pytest -s` prints the errors."""

import csv
import io
import math
import time
from dataclasses import dataclass, field

import pytest

from queueledger.api.gpu_activity import WastePage
from queueledger.api.usage_models import UsagePage
from queueledger.domain.instants import HOUR, instant_text
from queueledger.sandbox.prometheus import Prometheus
from tests.gpu_activity.exporter import INTERVAL, Device, Exporter
from tests.support.money import card, rate, served_ledger
from tests.support.objects import GPU
from tests.support.release import CHART
from tests.support.story import Story
from tests.support.waiting import eventually

START = int(time.time()) // HOUR * HOUR - 4 * HOUR
END = START + 3 * HOUR
OUTAGE = range(START + HOUR + 1200, START + HOUR + 2400)
MIG = "nvidia.com/mig-1g.10gb"
PERCENT, RATIO = "DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_DEV_GPU_UTIL_RATIO"
OLD_ENGINE, ENGINE = "DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO"


@dataclass
class Job:
    """One pod. `busy` is the part of each card that it keeps busy, at an instant."""

    busy: object
    metric: str = RATIO
    scrapers: tuple = ("relabelling",)
    cards: int = 1
    share: float = 1
    resource: str = GPU
    start: int = START
    end: int = END
    labels: dict = field(default_factory=dict)

    def devices(self, name):
        def value(at):
            # A pod that outlasts the test's hours is still there for the next scrape.
            if self.start <= at and (at < self.end or self.end == END):
                return round(100 * self.busy(at)) if self.metric == PERCENT else self.busy(at)
            return None

        labels = {"namespace": "vision", "pod": f"{name}-0", "container": "main", **self.labels}
        for number in range(self.cards):
            yield Device(self.metric, f"GPU-{name}-{number}", value, self.scrapers, labels)

    def used(self, start, end):
        instants = range(max(start, self.start), min(end, self.end))
        return self.cards * sum(self.busy(at) for at in instants if at not in OUTAGE)


def wave(middle, seconds):
    return lambda at: middle * (1 + 0.4 * math.sin(2 * math.pi * (at - START) / seconds))


JOBS = {
    "train": Job(wave(0.7, 1000), PERCENT, ("honoring", "relabelling"), cards=8),
    "notebook": Job(wave(0.05, 700), cards=2, start=START + 1234, end=END - 1711),
    "epochs": Job(lambda at: 0.9 if (at - START) % 600 < 450 else 0.1, scrapers=("honoring",)),
    "slice": Job(wave(0.4, 900), ENGINE, resource=MIG, labels={"GPU_I_ID": "3"}),
    "old-slice": Job(
        wave(0.6, 800), OLD_ENGINE, ("namespace-only",), resource=MIG, labels={"GPU_I_ID": "5"}
    ),
    "sharing": Job(wave(0.1, 1100), share=0.25, labels={"pod_uid": "6f1c", "vgpu": "2"}),
    "seldom": Job(wave(0.7, 1300), scrapers=("minutely",)),
    "asleep": Job(lambda at: 0),
}
UNKNOWN = {
    "unscraped": Job(lambda at: 1, scrapers=()),
    "blank": Job(lambda at: "NaN" if at % 60 < 30 else 2147483632),
}


def devices():
    for name, job in (JOBS | UNKNOWN).items():
        yield from job.devices(name)
    # The exporter has both metrics for a whole card, and a series for one that nobody holds.
    yield from Job(lambda at: 0.01, OLD_ENGINE, cards=8).devices("train")
    yield Device(RATIO, "GPU-sharing-0", lambda at: 0.95, ("relabelling",))
    yield Device(RATIO, "GPU-free", lambda at: 0, ("honoring", "relabelling"))


def allocations():
    story = Story()
    card(story, "standard", rate())
    for name, job in (JOBS | UNKNOWN).items():
        story.group(job.start, "vision", name)
        requests = {job.resource: str(job.cards * job.share)}
        story.ran(job.start, job.end, "vision", f"{name}-0", group=name, requests=requests)
    return story


def window(start, end):
    return {"from": instant_text(start), "to": instant_text(end)}


async def figures(service, start, end):
    page = await service.get("usage", by="job", **window(start, end))
    UsagePage.model_validate(page)
    return {
        row["job"]: {
            part: sum(map(float, amounts.values()))
            for part, amounts in {"usage": row["usage"], **row["sampled"]}.items()
            if amounts
        }
        for row in page["rows"]
    }


async def check(service, title, start, end):
    async def recorded():
        hours = [await figures(service, at, at + HOUR) for at in range(start, end, HOUR)]
        return all("used" in hour["train"] for hour in hours)

    await eventually(recorded)
    found, errors = await figures(service, start, end), {}
    for name, job in JOBS.items():
        row, truth = found[name], job.used(start, end)
        assert row["used"] + row["idle"] + row["unknown"] == pytest.approx(row["usage"])
        lost = len(range(max(start, OUTAGE.start), min(end, OUTAGE.stop)))
        assert row["unknown"] / job.cards / job.share == pytest.approx(lost, abs=2 * INTERVAL)
        errors[name] = row["used"] / truth - 1 if truth else row["used"]
    print(title, {name: f"{error:+.2%}" for name, error in errors.items()})
    assert max(map(abs, errors.values())) < 0.01
    for name in UNKNOWN:
        assert found[name] == {"usage": end - start, "unknown": end - start}


@pytest.mark.slow
async def test_used_hours_are_right_before_and_after_an_outage(postgres, api_server, tmp_path):
    exporter, story = Exporter(list(devices())), allocations()
    configuration = {
        "scrape_configs": exporter.scrape_configs(),
        # Prometheus does not start if a shipped rule is invalid.
        "rule_files": [str(CHART / "monitoring/alerts.yaml")],
    }
    async with (
        exporter.serving(),
        Prometheus(tmp_path / "prometheus", configuration) as prometheus,
        served_ledger(postgres, api_server, tmp_path, prometheus_url=prometheus.url) as served,
    ):
        ledger, service = served

        async def advance(instant):
            story.heartbeat(instant)
            await ledger.tell(story)

        async def unread():
            lines = (await service.request("GET", "/metrics")).text.splitlines()
            return [x.split()[-1] for x in lines if x.startswith("queueledger_gpu_activity_unread")]

        await exporter.run(START, OUTAGE.start, prometheus)
        await advance(START + HOUR)
        await check(service, "before", START, START + HOUR)

        # While Prometheus is down it scrapes nothing, so that time must stay unknown.
        await prometheus.kill()
        await prometheus.start()
        await exporter.run(OUTAGE.stop, END + 120, prometheus)

        # And it cannot be asked. What it has stored must fill in once it is back.
        await prometheus.kill()
        await advance(END)
        await eventually(unread, ["2.0"])
        assert await service.answers("/readyz")
        during = await figures(service, START + HOUR, END)
        assert during["train"] == {"usage": 16 * HOUR, "unknown": 16 * HOUR}
        await prometheus.start()
        await check(service, "the hour of the outage", START + HOUR, START + 2 * HOUR)
        await check(service, "the hour after it", START + 2 * HOUR, END)
        await check(service, "all three", START, END)
        await eventually(unread, ["0.0"])
        query = "SELECT count(*) FROM events WHERE subject LIKE 'GpuActivity/%'"
        assert await ledger.query(query) == [(3,)]

        flags = [f"--{name}={value}" for name, value in window(START, START + HOUR).items()]
        _, table, notes = await service.cli("usage", "--by=job", *flags)
        assert table.split()[2:6] == ["GPU-hours", "~used", "~idle", "~unknown"]
        assert "Sampled, and never billed" in notes
        cells = {line.split()[1]: line.split()[2:] for line in table.splitlines()}
        assert cells["unscraped"] == ["1.00", "-", "-", "1.00", "0.00", "-", "-", "-", "1.00"]
        assert cells["asleep"] == ["1.00", "0.00", "1.00", "0.00", "0.00", "-", "-", "-", "1.00"]
        _, sheet, _ = await service.cli("usage", "--waste", "--top=3", "-o=csv", *flags)
        jobs = [row["job"] for row in csv.DictReader(io.StringIO(sheet))]
        assert jobs == ["train", "notebook", "asleep"]
        _, table, _ = await service.cli("usage", "--waste", *flags)
        assert table.splitlines()[3].split()[3:] == ["asleep", GPU, "1.00", "0.00", "1.00", "0.00"]
        WastePage.model_validate(await service.get("usage/waste", **window(START, END)))
