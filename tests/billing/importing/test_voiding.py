"""Listing imports and withdrawing them."""

from dataclasses import replace

import pytest

from queueledger.billing.importing import catalog, voiding
from queueledger.billing.importing.publisher import UnfinishedError
from queueledger.billing.importing.voiding import Voider
from queueledger.domain.accounting.facts import ImportFact
from queueledger.domain.errors import InputError, NotFoundError
from tests.billing.importing.support import FailingLog, run
from tests.support.books import Books
from tests.support.money import card, rate
from tests.support.objects import GPU
from tests.support.story import at


@pytest.fixture
def voider(ledger):
    return Voider(ledger.database, ledger.log, "bo")


async def listed(ledger):
    async with ledger.database.snapshot() as connection:
        return await catalog.list_imports(connection)


def jobs(names, gpus=1, tenant="", namespace="vision"):
    rows = (f"{name},{namespace},{tenant},{at(0)},{at(1)},{gpus}" for name in names)
    return "\n".join(["name,namespace,tenant,start,end,gpus", *rows])


async def test_voided_rows_can_be_imported_again_with_any_values(ledger, story, importer, voider):
    await run(importer, jobs("z", tenant="kept"))
    for gpus, tenant in ((8, "Newlab"), (8, "Newlab"), (2, "newlab")):
        result = await run(importer, jobs("ab", gpus, tenant))
        assert await ledger.gpu_hours() == {"kept": 1, tenant: 2 * gpus}
        assert (await run(importer, jobs("ab", gpus, tenant))).counts.present == 2
        voided = await voider.run(result.id, "typo")
        assert (voided.void.author, voided.void.tenants) == ("bo", [tenant])
        assert await ledger.gpu_hours() == {"kept": 1}
    assert sorted(each.state for each in await listed(ledger)) == ["active", *["voided"] * 3]
    with pytest.raises(InputError, match=r"was voided at .* by bo"):
        await voider.run(result.id, "again")
    with pytest.raises(NotFoundError, match="there is no import 'x'"):
        await voider.run("x", "typo")
    with pytest.raises(InputError, match="needs a reason"):
        await voider.run(result.id, " ")


async def test_imports_of_earlier_versions_are_told_apart(
    ledger, story, importer, voider, monkeypatch
):
    monkeypatch.setattr(catalog, "_OLD_BATCH_ROWS", 2)
    lots = [(0, "pat", "ab"), (1, "kim", "c"), (2, "pat", "d"), (3, "pat", "ef"), (999, "pat", "g")]
    for second, author, names in lots:
        for name in names:
            row = ImportFact("default", at(0), at(1), {"cpu": "2", GPU: "1"}, author=author)
            story.see(at(200) + second, "vision", name, row)
    await ledger.tell(story)
    before = await listed(ledger)
    assert [(each.group.source.author, each.group.rows) for each in before] == [
        *(("pat", 3), ("kim", 1), ("pat", 2), ("pat", 1))
    ]
    await voider.run(before[0].id, "wrong zone")
    assert await ledger.gpu_hours("job") == dict.fromkeys("cefg", 1)
    assert [each.id for each in await listed(ledger)] == [each.id for each in before]
    assert (await run(importer, jobs("abd"))).counts.new == 3


async def test_an_interrupted_void_is_finished_by_the_next(
    ledger, story, importer, voider, monkeypatch
):
    monkeypatch.setattr(voiding, "PAGE_ROWS", 2)
    result = await run(importer, jobs("abcde"))
    with pytest.raises(UnfinishedError, match="void the import again"):
        await replace(voider, log=FailingLog(ledger.log)).run(result.id, "first")
    assert [each.state for each in await listed(ledger)] == ["partly voided"]
    await voider.run(result.id, "second")
    assert [(each.state, each.void.reason) for each in await listed(ledger)] == [
        ("voided", "first")
    ]
    assert await ledger.gpu_hours() == {}


async def test_corrections_name_an_import_and_its_void(ledger, story, importer, voider):
    card(story, "standard", rate(per_hour="2"))
    await ledger.tell(story)
    books = Books(ledger)
    await books.close("2026-03")
    result = await run(importer, jobs("a"))
    await books.close("2026-04")
    await voider.run(result.id, "typo")
    await books.close("2026-05")
    closings = (await books.stored()).values()
    lines = [line for closing in closings for each in closing.statements for line in each.lines]
    assert [(line.amount, line.reason.partition(" changed")[0]) for line in lines] == [
        ("2.00", f"the import {result.id} by ada"),
        ("-2.00", f"the voiding of the import {result.id} by bo (typo)"),
    ]
