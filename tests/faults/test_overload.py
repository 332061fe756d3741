import pytest

from queueledger.sandbox.stand_ins import StandInQueueController
from tests.faults.overload import overload
from tests.support.queues import Site


@pytest.mark.slow
async def test_large_queries_and_padded_pods_cost_others_nothing(new_api_server, tmp_path):
    async with (
        new_api_server() as server,
        Site(server, tmp_path) as site,
        StandInQueueController(site.admin),
    ):
        report = await overload(site)
    assert report["answers"] == {(200, 60_000): 24}
    assert {allowed for _, allowed in report["loaded"]} == {False}
    assert (report["budget"], report["lease_lapsed"]) == ("Blocking", False)
    assert report["megabytes"]["together"] < 1000
