"""The output of sacct, and jobs that share a name."""

import pytest

from queueledger.domain.errors import InputError
from queueledger.domain.units import WELL_KNOWN
from tests.billing.importing.support import run
from tests.support.objects import GPU

TIMES = "2026-03-01T09:00:00|2026-03-01T12:00:00"
SACCT = f"""\
JobID|JobName|Account|Partition|Start|End|Elapsed|AllocCPUS|ReqMem|CPUTime|AllocTRES|State
41|"x" y|my_lab|gpu|{TIMES}|03:00:00|8|64G|1-00:00:00|billing=8,cpu=8,gres/gpu=2,mem=64G|TIMEOUT
41.batch|batch|my_lab||{TIMES}|03:00:00|8||1-00:00:00|cpu=8,gres/gpu=2,mem=64G,node=1|COMPLETED
41.0|python|my_lab||{TIMES}|03:00:00|8||1-00:00:00|cpu=8,gres/gpu=2,mem=64G,node=1|COMPLETED
42|runs|my_lab|gpu|2026-03-01T09:00:00|Unknown|01:00:00|1|1G|01:00:00|cpu=1,mem=1G|RUNNING
43_[1-4]|waits|my_lab|gpu,cpu|None|2026-03-01T09:00:00|00:00:00|0|1G|00:00:00||CANCELLED by 5
"""


def hours(result):
    return {name: WELL_KNOWN.hours_text(name, each) for name, each in result.totals.usage.items()}


@pytest.mark.parametrize(
    "content",
    [
        SACCT,
        SACCT.replace("\n", "|\n"),
        SACCT.replace("Alloc", "Alloc ").replace("Job", "Job ").replace("ReqMem", "Req Mem"),
        SACCT.replace("|End|", "|Eligible|"),
        SACCT.replace("gres/gpu=2", "gres/gpu:a100=2,gres/gpu=2"),
        SACCT.replace("JobID|JobName|Account", "name|Comment|namespace").replace("my_", "my-"),
    ],
    ids=["-P", "-p", "words", "no end", "typed", "renamed"],
)
async def test_a_job_counts_once_without_its_steps(ledger, story, importer, content):
    result = await run(importer, content)
    assert hours(result) == {"cpu": "24.00", "memory": "192.00", GPU: "6.00"}
    assert (result.counts.rows, result.counts.steps, result.counts.unfinished) == (5, 2, 2)
    assert await ledger.gpu_hours("namespace", queue="gpu") == {"my-lab": 6}


async def test_older_memory_is_for_each_cpu_or_node(story, importer):
    header = "JobID|Account|Start|End|AllocCPUS|ReqMem"
    rows = f"{header}|NNodes\n1|a|{TIMES}|8|4Gc|2\n2|a|{TIMES}|8|16Gn|2"
    assert hours(await run(importer, rows, dry_run=True))["memory"] == "192.00"
    with pytest.raises(InputError, match="add NNodes or AllocTRES"):
        await run(importer, f"{header}\n2|a|{TIMES}|8|16Gn")
    with pytest.raises(InputError, match="column 'AllocGRES': this looks like an amount"):
        await run(importer, f"{header}|AllocGRES\n2|a|{TIMES}|8|16G|gpu:2")


def tasks(*numbers, column="Job ID", start="09:00", end="10:00"):
    rows = (f"7_{n},sweep,vision,2026-03-01 {start},2026-03-01 {end},2" for n in numbers)
    return "\n".join([f"{column},name,namespace,start,end,gpus", *rows])


async def test_array_tasks_each_count_once(ledger, story, importer):
    assert (await run(importer, tasks(1, 2, 2))).counts.repeated == 1
    result = await run(importer, tasks(1, 2, 3, 4))
    assert (result.counts.new, result.counts.present) == (2, 2)
    assert "2 rows have an imported row's name and times, but another id" in result.warnings
    for content, options in (
        (tasks(1, start="09:30", end="10:30"), {}),
        (tasks(1, column="note", start="08:30"), {}),
        (tasks(1, column="note"), {}),
        (tasks(1, 2, 3, 4, column="note"), {"repeats": "count"}),
    ):
        with pytest.raises(InputError, match="which this overlaps"):
            await run(importer, content, **options)
    assert await ledger.gpu_hours() == {"lab": 8}


async def test_equal_rows_without_ids_need_a_choice(ledger, story, importer):
    content = tasks(1, 2, 3, 4, column="note")
    with pytest.raises(InputError, match=r"line 3: 'sweep' equals line 2, .* --repeats count"):
        await run(importer, content)
    assert (await run(importer, content, repeats="count")).counts.new == 4
    assert (await run(importer, content, repeats="count")).counts.present == 4
    assert await ledger.gpu_hours() == {"lab": 8}


async def test_a_row_that_was_imported_without_its_id_is_the_same_row(ledger, story, importer):
    await run(importer, tasks(1, column="note"))
    assert (await run(importer, tasks(1))).counts.present == 1
    with pytest.raises(InputError, match="void that import"):
        await run(importer, tasks(1, 2))
    assert await ledger.gpu_hours() == {"lab": 2}
