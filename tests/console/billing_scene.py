"""Half a year of bills, in a zone whose clocks change in March and a currency without decimals.

Recording begins in February, which stays open. March and April are closed, and March is repriced
after each close. May has an Adjustment, and June is still running.
"""

import random

from queueledger.domain.accounting.facts import ImportFact, ImportFileFact, QueueFact
from queueledger.domain.instants import DAY, HOUR, zone_named
from queueledger.domain.periods import parse_instant
from queueledger.kube.resources import NAMESPACES
from tests.support.money import adjustment, card, rate
from tests.support.objects import GPU, create_namespace, unique
from tests.support.story import Story

ZONE = "Europe/Berlin"
OWN, OTHER, STEADY = unique("acoustics"), unique("hush"), unique("steady")
LAB = unique("lab")
"""A second namespace of the tenant OWN."""
TENANTS = {OWN: OWN, LAB: OWN, OTHER: OTHER, STEADY: STEADY}


def local(text):
    return parse_instant(f"2026-{text}", zone_named(ZONE))


def prices(story, name, gpu, valid_from=0):
    special = (
        rate(per_hour="411.7", nodeClass="H100"),
        rate("cpu", "1.3", tenant=OTHER),
        rate("memory", "0", unit="1Gi", queue=f"{OTHER}/own"),
        rate("memory", "0.1", unit="1Gi", queue="shared"),
    )
    general = rate(per_hour=gpu), rate("cpu", "3.37")
    card(story, name, *general, *special, valid_from=valid_from, currency="JPY")


def _jobs(story, month, draw):
    """Every namespace uses the same names."""
    for namespace in OWN, LAB, OTHER:
        for number in range(6):
            job, start = f"job-{month}-{number}", local(f"{month}-01") + draw.randrange(27 * DAY)
            story.group(start, namespace, job, draw.choice(["shared", f"{namespace}/own"]))
            for pod in range(3):
                story.ran(
                    *(start + pod, start + draw.randrange(600, 2 * DAY), namespace, f"{job}-{pod}"),
                    requests={GPU: str(draw.randint(1, 3)), "cpu": f"{draw.randrange(1, 9000)}m"},
                    group=job,
                    node_class=draw.choice(["A100", "H100"]),
                    labels={"team": draw.choice("xyz")},
                )


async def tell(ledger, service, cluster):
    """Returns the story, so that a test can go on with it."""
    story, draw, began = Story(), random.Random(20), local("02-10")

    async def close(month):
        await ledger.tell(story)
        options = {"month": month, "allow-skip": True}
        answer = await service.request("POST", "/api/v1/closes", params=options)
        assert answer.is_success, answer.text

    story.heartbeat(began)
    story.see(began, "", "shared", QueueFact("root"))
    for namespace, tenant in TENANTS.items():
        await create_namespace(cluster, namespace, tenant)
        uid = (await cluster.get(NAMESPACES, namespace))["metadata"]["uid"]
        story.namespace(began, namespace, tenant, uid=uid)
    prices(story, "list", "100")
    story.pod(began, STEADY, "always", scheduled_at=began)
    old = local("01-01") - 50 * DAY
    row = ImportFact("retired", old, old + HOUR, {GPU: "3"}, author="pat", import_id="20260210-0a")
    story.see(began, OTHER, "ancient", row)
    story.see(
        began, "", row.import_id, ImportFileFact("pat", old, old + HOUR, [OTHER], "slurm.csv")
    )
    for month in "03", "05":
        _jobs(story, month, draw)
    adjustment(story, "outage", OWN, "2026-05", "-5000", "credit for the outage")
    story.heartbeat(local("06-10"))
    await close("2026-03")
    prices(story, "spring", "110", local("03-29"))
    await close("2026-04")
    prices(story, "late", "130", local("03-31"))
    await ledger.tell(story)
    return story
