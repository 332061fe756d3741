"""Workbooks and gzip give the rows of the CSV, and cannot expand without limit."""

import gzip
import io
import tempfile
from datetime import datetime, timedelta

import pytest
import xlsxwriter

from queueledger.billing.importing import unpacking
from queueledger.domain.errors import InputError
from tests.billing.importing.test_reading import rows_of, spelling

CLEAN = """\
name,namespace,queue,start,duration,cpu,memory
17,vision,fast,2026-03-02 09:00:01,25:30:00,1.234,64Gi
b,vision,fast,2026-03-03 00:00:00,1:00:00,0.3,1Gi
"""


def workbook(*sheets, edit=lambda sheet: None):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"default_date_format": "dd/mm/yy hh:mm"}) as book:
        book.add_worksheet("Notes").write("A1", "Exported for finance")
        length = book.add_format({"num_format": "[h]:mm:ss"})
        for name in sheets:
            sheet = book.add_worksheet(name)
            sheet.write_row("B3", CLEAN.splitlines()[0].split(","))
            sheet.write_row(
                "B4", [17, "vision", None, datetime.fromisoformat("2026-03-02 09:00:01")]
            )
            sheet.write_row("B5", ["b", "vision", None, datetime.fromisoformat("2026-03-03")])
            sheet.merge_range("D4:D5", "fast")
            sheet.write_column("F4", [timedelta(hours=25.5), timedelta(hours=1)], length)
            sheet.write_column("G4", [1.234, 0.1 + 0.2])
            sheet.write_column("H4", ["64 GiB", "1Gi"])
            edit(sheet)
    return file.getvalue()


async def unpacked(content, **options):
    with tempfile.TemporaryFile() as file:
        file.write(content)
        async with unpacking.as_csv(file, spelling(**options)) as (text, given):
            text.seek(0)
            return [row[1:] for row in rows_of(text.read(), decimal=given.decimal)]


async def test_each_container_gives_the_same_rows():
    expected = await unpacked(CLEAN.encode())
    assert [fact.end - fact.start for _, _, fact in expected] == [91800, 3600]
    assert await unpacked(gzip.compress(CLEAN.encode("utf-16"))) == expected
    assert await unpacked(workbook("Jobs")) == expected
    packed = gzip.compress(workbook("May", "June"))
    assert await unpacked(packed, sheet="June", decimal="comma") == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (workbook("May", "June"), "has the sheets 'May', 'June'; name one with --sheet"),
        (
            workbook("Jobs", edit=lambda sheet: sheet.write_formula("G5", "=1/0", None, "#DIV/0!")),
            "line 5, column cpu: '#DIV/0!' is a spreadsheet's error",
        ),
        (
            workbook("Jobs", edit=lambda sheet: sheet.write("Z1048576", 1)),
            "cannot be read within the limits of 384 MiB",
        ),
        (workbook("Jobs", edit=lambda sheet: sheet.write("G5", "1.200")), "1.200 or 1200"),
        (workbook("Jobs")[:-100], "not a workbook that can be read"),
        (gzip.compress(CLEAN.encode())[:-5], "damaged or cut short"),
        (gzip.compress(b"") + bytes(2**21), "unpacks to nothing"),
        (gzip.compress(bytes(2**21)), "unpacks to more than the limit of 1 MiB"),
    ],
    ids=[
        "two tables",
        "error",
        "far cell",
        "text",
        "cut workbook",
        "cut gzip",
        "padding",
        "large gzip",
    ],
)
async def test_what_cannot_be_unpacked_names_the_cause(content, cause, monkeypatch):
    monkeypatch.setattr(unpacking, "MAX_BYTES", 2**20)
    with pytest.raises(InputError, match=cause):
        await unpacked(content)
