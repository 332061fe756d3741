"""A dry run's money, and slips that are valid values."""

import pytest

from queueledger.billing.importing.plausibility import meant_by
from queueledger.domain.errors import InputError
from queueledger.domain.instants import HOUR
from queueledger.domain.quantities import NANO
from tests.billing.importing.support import run
from tests.support.money import card, rate
from tests.support.objects import GPU
from tests.support.story import at

H100 = "NVIDIA-H100"


@pytest.fixture(autouse=True)
async def priced(ledger, story, importer):
    own = rate(GPU, "3", nodeClass=H100, tenant="robotics")
    card(story, "old", rate(GPU, "2"), rate(GPU, "4.10", nodeClass=H100), own)
    card(story, "new", rate(GPU, "2"), rate(GPU, "5", nodeClass=H100), valid_from=at(24))
    await ledger.tell(story)
    importer.capacity = {GPU: 80 * NANO}


def jobs(*rows, column=GPU):
    lines = (f"j{n},vision,{at(a)},{at(b)},{rest}" for n, (a, b, rest) in enumerate(rows))
    return "\n".join([f"name,namespace,start,end,tenant,node_class,{column}", *lines])


async def test_a_dry_run_prices_each_hour_at_its_own_rate(importer):
    content = jobs((20, 30, f",{H100},8"), (0, 1, f"robotics,{H100},1"))
    result = await run(importer, content, dry_run=True)
    assert result.totals.cost_texts() == ("374.20", {"lab": "371.20", "robotics": "3.00"})
    assert (result.id, result.warnings) == (None, [])


async def test_a_misspelt_name_is_refused_until_it_is_renamed_or_allowed(ledger, importer):
    content = jobs((0, 1, ",H100,1"), column=f"{GPU}s")
    with pytest.raises(InputError) as refusal:
        await run(importer, content)
    preview = await run(importer, content, dry_run=True)
    for advice in (f'--rename "H100={H100}"', f'--rename "{GPU}s={GPU}"'):
        assert advice in str(refusal.value) and advice in "".join(preview.warnings)
    assert await ledger.gpu_hours() == {}
    renames = {f"{GPU}s": GPU}
    renamed = await run(importer, content, dry_run=True, renames={**renames, "h100": H100})
    allowed = await run(importer, content, renames=renames, allowed_names=["H100"])
    assert [each.totals.cost_texts()[0] for each in (renamed, allowed)] == ["4.10", "2.00"]
    assert not meant_by("NVIDIA-A100", [H100]) and meant_by("NVIDA-H100", [H100]) == H100
    assert not meant_by("amd.com/gpu", [GPU]) and not meant_by("x.io/fpga", ["x.io/gpu"])


async def test_what_may_be_honest_is_warned_of(importer):
    full = (0, 1, f",{H100},80")
    for content, warnings in {
        jobs(full, (1, 2, f",{H100},80")): [],
        jobs(full, (0.5, 2, f",{H100},1")): [f"hold 81 of {GPU} at 2026-03-01T00:30:00Z, but"],
        jobs((0, 1, ",NVIDIA-V100,1")): ["no Node or rate has the node class NVIDIA-V100"],
        jobs((0, 1, ",,1")): ["depends on the node class"],
        jobs((0, 1, f"labb,{H100},1")): ['did you mean "lab"?'],
        jobs((0, 1, ",,1"), column="amd.com/gpu"): ["no Node offers amd.com/gpu", "no rate covers"],
    }.items():
        found = (await run(importer, content, dry_run=True)).warnings
        assert all(part in whole for part, whole in zip(warnings, found, strict=True)), found
    result = await run(importer, jobs((0, 10, ",NVIDIA-V100,8000")))
    assert result.id and "hold 8000 of" in result.warnings[0]


async def test_a_node_class_is_missed_only_under_a_card_that_names_one(ledger, story, importer):
    card(story, "flat", rate(GPU, "2"), valid_from=at(48))
    await ledger.tell(story)
    assert (await run(importer, jobs((48, 49, ",,1")), dry_run=True)).warnings == []
    [warning] = (await run(importer, jobs((47, 49, ",,1")), dry_run=True)).warnings
    assert "depends on the node class" in warning


async def test_rows_that_are_priced_together_keep_their_tenants_and_rates(ledger, story, importer):
    for hour, tenant in {0: "lab", 20: "robotics", 40: "idle", 50: "lab"}.items():
        story.namespace(at(hour), "speech", tenant, created=at(-1000))
    await ledger.tell(story)
    spans = [(0, 20), (19, 25), (20, 24), (24, 40), (10, 30), (50, 60)]
    content = jobs(*((*span, f",{H100},2") for span in spans))
    result = await run(importer, content.replace("vision", "speech"))
    assert result.totals.usage == {GPU: 2 * 76 * HOUR * NANO}
    assert await ledger.gpu_hours() == {"lab": 82, "robotics": 70}
    assert result.totals.cost_texts() == ("656.20", {"lab": "354.20", "robotics": "302.00"})


async def test_each_resource_has_its_own_peak(importer):
    importer.capacity = {"cpu": NANO, GPU: NANO}
    content = jobs((0, 2, ",,,2"), (1, 3, ",,1.5,1"), (3, 4, ",,1,3"), (3.5, 5, ",,1,"))
    result = await run(importer, content.replace(GPU, f"cpu,{GPU}"), dry_run=True)
    assert [each.partition(", but")[0] for each in result.warnings[:2]] == [
        "the rows hold 2 of cpu at 2026-03-01T03:30:00Z",
        f"the rows hold 3 of {GPU} at 2026-03-01T01:00:00Z",
    ]
