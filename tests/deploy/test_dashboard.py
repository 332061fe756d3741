"""The Grafana dashboard names only metrics that the service exports."""

import itertools
import json
import re
import shutil
import sys

import pytest
import yaml

from tests.support.commands import run
from tests.support.release import CHART

DASHBOARD = json.loads((CHART / "monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]

# In a process of its own, since exporting can be set up only once.
EXPORT_EVERY_METRIC = """
from contextlib import ExitStack
from opentelemetry.metrics import Counter, Histogram
from prometheus_client import REGISTRY, generate_latest
from queueledger.telemetry import metrics
from queueledger.telemetry.export import TENANT_REGISTRY, exporting

with exporting({}, 0), ExitStack() as shown:
    for gauge in (*metrics.GAUGES, *metrics.TENANT_GAUGES):
        shown.enter_context(gauge.showing(lambda: [(1, {})]))
    metrics.WRITES["pods", 200] += 1
    for each in vars(metrics).values():
        if isinstance(each, Counter):
            each.add(1)
        elif isinstance(each, Histogram):
            each.record(1)
    print((generate_latest(REGISTRY) + generate_latest(TENANT_REGISTRY)).decode())
"""


async def test_every_metric_that_a_panel_names_is_exported():
    exported = re.findall(r"(?m)^\w+", await run(sys.executable, "-c", EXPORT_EVERY_METRIC))
    variables = [each["query"] for each in DASHBOARD["templating"]["list"]]
    named = set(re.findall(r"queueledger_\w+", " ".join(QUERIES + variables)))
    assert named - set(exported) == set()
    # FastAPI exports this one.
    others = [query for query in QUERIES if "queueledger_" not in query]
    assert ["http_server_request_duration_seconds_bucket" in each for each in others] == [True]


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
async def test_every_query_is_valid(tmp_path):
    rules = [
        {"record": f"query_{number}", "expr": query.replace("$__rate_interval", "5m")}
        for number, query in enumerate(QUERIES)
    ]
    (tmp_path / "rules.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "all", "rules": rules}]})
    )
    assert "SUCCESS" in await run("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_no_panel_covers_another_or_shares_its_id():
    cells = [
        cell
        for place in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for cell in itertools.product(
            range(place["x"], place["x"] + place["w"]), range(place["y"], place["y"] + place["h"])
        )
    ]
    assert len(cells) == len(set(cells))
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
