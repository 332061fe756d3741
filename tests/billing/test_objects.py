"""RateCards and Adjustments in a real cluster: from `kubectl apply` to status and statements."""

import json
import time

import pytest

from queueledger.domain.instants import month_start, zone_named
from queueledger.domain.periods import month_of
from queueledger.domain.queues.references import AUTHOR_ANNOTATION
from queueledger.kube.resources import ADJUSTMENTS, NAMESPACE_USAGES, RATE_CARDS
from tests.support.money import card_spec, rate
from tests.support.objects import GPU, create_namespace, run_pod
from tests.support.queues import Site, refusal
from tests.support.service import Service
from tests.support.waiting import eventually

UTC = zone_named("UTC")
FUTURE = 4_000_000_000


@pytest.fixture(scope="module")
async def site(new_api_server, tmp_path_factory):
    async with new_api_server() as server, Site(server, tmp_path_factory.mktemp("site")) as site:
        yield site


def body(name, spec, author=None):
    annotations = {"annotations": {AUTHOR_ANNOTATION: author}} if author else {}
    return {"metadata": {"name": name, **annotations}, "spec": spec}


def credit(month="2026-03"):
    return {"tenant": "vision", "month": month, "amount": "-1.5", "reason": "goodwill"}


async def hints(cluster, resource, item):
    """The ends of the warnings that kubectl would print as it creates the object."""
    whole = {"apiVersion": resource.api_version, "kind": resource.kind, **item}
    async with await cluster.open("POST", f"{resource.path()}?dryRun=All", whole) as response:
        warnings = response.headers.getall("Warning", [])
    return [json.loads(each.removeprefix("299 - ")).rpartition("; ")[2] for each in warnings]


@pytest.mark.parametrize(
    ("rates", "cause"),
    [
        ([rate(per_hour="1,6")], 'must be a price such as "1.60"'),
        ([rate(subtree=True)], "needs a queue"),
        ([rate("memory", unit="0")], "unit"),
        ([rate("memory", unit=0)], "unit"),
        ([rate(per_hour="-1")], "perHour"),
        ([rate(per_hour=0.1)], "perHour"),
        ([rate(basis="guaranteed", nodeClass="H100")], "only allocated usage has a node class"),
    ],
)
async def test_the_schema_refuses_an_unsound_card(site, rates, cause):
    assert cause in await refusal(site.admin.create(RATE_CARDS, body("bad", card_spec(*rates))))


@pytest.mark.parametrize(
    ("sharing", "cause"),
    [
        ({"idle": {"by": "usage"}}, '"allocation", "guarantee", "evenly"'),
        ({"idle": {"by": "evenly", "resource": GPU}}, "evenly takes no resource"),
        ({"system": {"namespaces": ["kube-*"]}}, "without patterns"),
        ({"fixed": [{"name": "rent", "perMonth": "1,200"}]}, 'an amount such as "1200"'),
        ({"fixed": [{"name": "rent", "perMonth": "1"}] * 2}, "Duplicate value"),
    ],
)
async def test_the_schema_refuses_unsound_sharing(site, sharing, cause):
    card = body("bad", card_spec(rate(), sharing=sharing))
    assert cause in await refusal(site.admin.create(RATE_CARDS, card))


async def test_an_author_cannot_be_forged_while_the_service_is_down(site):
    card = body("forged", card_spec(rate(), valid_from=FUTURE), "somebody")

    async def refused():
        path = RATE_CARDS.path()
        whole = {"apiVersion": RATE_CARDS.api_version, "kind": RATE_CARDS.kind, **card}
        return await refusal(site.admin.request("POST", f"{path}?dryRun=All", whole))

    assert "queueledger.io/author must be" in await eventually(refused)
    anonymous = site.admin.create(ADJUSTMENTS, body("anonymous", credit()))
    assert "queueledger.io/author must be" in await refusal(anonymous)


async def test_from_objects_to_status_and_a_statement(site, database_url, kafka, topic):
    admin, port = site.admin, site.settings.admission_port
    settings = {"database_url": database_url, "admission_port": port, "data_dir": site.folder}
    settings |= {"kafka_bootstrap": kafka.bootstrap, "kafka_topic": topic}
    async with Service(site.server, site.folder, **settings) as service:
        spec = card_spec(rate(per_hour="3600"))
        card = await admin.create(RATE_CARDS, body("standard", spec, "somebody"))
        author = card["metadata"]["annotations"][AUTHOR_ANNOTATION]
        assert author != "somebody"
        card = await admin.patch(RATE_CARDS, "standard", body("standard", spec, "somebody"))
        assert card["metadata"]["annotations"] == {AUTHOR_ANNOTATION: author}
        cheaper = admin.patch(RATE_CARDS, "standard", {"spec": card_spec(rate())})
        assert "cannot change" in await refusal(cheaper)
        crossing = rate(queue="spot"), rate(per_hour="2", nodeClass="H100")
        for other, cause in [
            (card_spec(rate()), "same validFrom"),
            (card_spec(rate(), valid_from=FUTURE, currency="EUR"), "cannot be mixed"),
            (card_spec(rate("memory"), valid_from=FUTURE), "needs a unit"),
            (card_spec(rate("kubernetes.io/batch-memory"), valid_from=FUTURE), "needs a unit"),
            (card_spec(rate(), rate(basis="allocated"), valid_from=FUTURE), "two rates for"),
            (card_spec(rate("gpu"), valid_from=FUTURE), 'did you mean "nvidia.com/gpu"'),
            (card_spec(rate(per_hour="1,6"), valid_from=FUTURE), 'such as "1.60"'),
            (card_spec(*crossing, valid_from=FUTURE), "matches two rates equally well"),
            (card_spec(rate("*"), valid_from=FUTURE, sharing={"idle": {}}), "general rates"),
            (
                card_spec(rate(), valid_from=FUTURE, sharing={"idle": {"resource": "gpu"}}),
                'did you mean "nvidia.com/gpu"',
            ),
        ]:
            assert cause in await refusal(admin.create(RATE_CARDS, body("other", other)))

        began = month_start(int(time.time()), UTC)
        last_month = month_of(began - 1, UTC)
        await admin.create(ADJUSTMENTS, body("credit", credit(last_month)))
        await create_namespace(admin, "vision")
        typos = rate(queue="defualt", subtree=True), rate("cpu", tenant="visoin")
        ahead = body(
            "ahead", card_spec(*typos, rate("cpu"), rate("x.io/y", unit=8), valid_from=FUTURE)
        )
        meant = ['did you mean "vision"?', 'did you mean "default"?']
        await eventually(lambda: hints(admin, RATE_CARDS, ahead), meant)
        system = {"system": {"namespaces": ["kube-sytem", "default"]}}
        shared = body("shared", card_spec(rate(), valid_from=FUTURE, sharing=system))
        assert await hints(admin, RATE_CARDS, shared) == ['did you mean "kube-system"?']
        typo = body("typo", credit() | {"tenant": "visoin"})
        assert await hints(admin, ADJUSTMENTS, typo) == meant[:1]
        assert await hints(admin, ADJUSTMENTS, body("right", credit())) == []
        await run_pod(admin, "vision", "across", {GPU: "2"}, began - 10, began + 3)
        await run_pod(admin, "vision", "odd", {"example.com/fpga": "1"}, began, began + 3)

        async def shown():
            status = (await admin.get(NAMESPACE_USAGES, "current", "vision") or {}).get(
                "status", {}
            )
            return [status.get("usage", {}).get(key) for key in ("cost", "currency", "unpriced")]

        await eventually(shown, ["6.00", "USD", ["example.com/fpga"]])
        await service.caught_up()
        await service.cli("close", last_month)
        [statement] = (await service.get(f"statements/{last_month}"))["statements"]
        assert [(line["amount"], line.get("author")) for line in statement["lines"]] == [
            ("20.00", None),
            ("-1.50", author),
        ]
