"""Files as people and spreadsheets save them give the clean file's rows, or name the cause."""

import io
import re
from datetime import datetime

import pytest

from queueledger.billing.importing.amounts import Notation, read_amount
from queueledger.billing.importing.cells import Spelling
from queueledger.billing.importing.csv_reader import Sheet
from queueledger.billing.importing.durations import read_duration
from queueledger.billing.importing.rows import Rows
from queueledger.billing.importing.times import read_time
from queueledger.domain.accounting.facts import ImportFact
from queueledger.domain.errors import InputError
from queueledger.domain.instants import zone_named
from tests.support.objects import GPU
from tests.support.story import at

HEADER = "name,namespace,queue,start,end,tenant,node_class,cpu,memory,nvidia.com/gpu"
FIRST = "café,vision,default,2026-03-14 09:00:00,2026-03-15 10:30:00,Lab,H100,1.5,16Gi,8"
SECOND = "=1+1,speech,speech/asr,2026-03-20T00:00:00Z,2026-03-20T03:00:00+02:00,,,1200,,0"
CLEAN = f"{HEADER}\n{FIRST}\n{SECOND}\n"
HELD = {"cpu": "1.5", "memory": "17179869184", GPU: "8"}
EXPECTED = [
    ("vision", "café", ImportFact("default", at(321), at(346.5), HELD, "Lab", "H100")),
    ("speech", "=1+1", ImportFact("speech/asr", at(456), at(457), {"cpu": "1200"})),
]


def spelling(tz="UTC", **options):
    return Spelling(zone_named(tz), **options)


def rows_of(content, known=None, **options):
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    given = spelling(**options)
    return list(Rows(Sheet(file, given.encoding, given.renamed), given, known or {}, now=at(1000)))


def each_line(change):
    return "".join(f"{change(line)}\n" for line in CLEAN.splitlines())


SAME = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "old line ends": CLEAN.replace("\n", "\r"),
    "decimal comma": "sep=;\n" + CLEAN.replace(",", ";").replace("1.5", "1,5"),
    "grouped digits": CLEAN.replace("1200", "1\xa0200"),
    "quoted": each_line(lambda line: ", ".join(f'"{cell}"' for cell in line.split(","))),
    "header case": CLEAN.replace(HEADER, HEADER.upper().replace("_", " ")),
    "titles": f"Usage by namespace, start to end\n\n# exported,today\n{CLEAN}",
    "title in another encoding": "Coût\n".encode("cp1252") + CLEAN.encode(),
    "blank rows": CLEAN.replace("\n", "\n  \n,,,,,,,,,\n"),
    "joined files": f"{HEADER}\n{FIRST}\n\ufeff{HEADER}\n{SECOND}",
    "empty last column": each_line(lambda line: f"{line},"),
    "other column": each_line(lambda line: f"{'gpu_model' if line == HEADER else 'A'},{line}"),
    "columns reversed": each_line(lambda line: ",".join(reversed(line.split(",")))),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "namespace case": CLEAN.replace("speech", " Speech"),
    "queue as a workload names it": CLEAN.replace("speech/asr", "namespace/asr"),
    "queue by its mirror": CLEAN.replace("speech/asr", "nq.speech.asr"),
    "queue by its parent mirror": CLEAN.replace("speech/asr", "nqp.speech.asr"),
    "queue as a parent is named": CLEAN.replace("default", "cluster/default"),
    "headers in words": CLEAN.replace(
        HEADER, "Job Name,Namespace,Queue,Start Time,End Time,Tenant,GPU Type,CPUs,RAM,GPUs"
    ),
    "unit with a space": CLEAN.replace("16Gi", "16 GiB"),
    "unit in the header": CLEAN.replace("memory", "Memory (GiB)").replace("16Gi", "16"),
    "epoch milliseconds": CLEAN.replace("2026-03-14 09:00:00", f"{at(321)}250"),
    "duration": CLEAN.replace(",end,", ",Duration,")
    .replace("2026-03-15 10:30:00", "25:30:00")
    .replace("2026-03-20T03:00:00+02:00", "1h"),
    "total row": CLEAN + "Total,,,,,,,1201.5,,8\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "other units": CLEAN.replace("1.5,16Gi,8", "1500m,16384Mi,8.0").replace("1200", "1.2E+03"),
}


@pytest.mark.parametrize("variant", SAME)
def test_any_spelling_gives_the_same_rows(variant):
    rows = rows_of(SAME[variant])
    assert [(row.namespace, row.name, row.fact) for row in rows] == EXPECTED
    assert [row.plain_uid for row in rows] == [row.plain_uid for row in rows_of(CLEAN)]


def test_a_rows_uid_never_changes():
    assert rows_of(CLEAN)[0].plain_uid == "import-655e3e969f7894a946f15310fa25ee63"


REFUSED = [
    ("", "the file is empty"),
    ("a,b\n1,2\n", "no header"),
    (CLEAN.replace("start,", "line,"), "line 1: the header has no column start"),
    (CLEAN.replace("namespace", "team"), "--rename COLUMN=namespace, or give --namespace"),
    (
        f"{HEADER}\n,,,,,,,cores,GiB,\n{FIRST}",
        "line 2: it has no time or amount; if it gives units",
    ),
    (CLEAN.replace("queue", "qeue"), "'qeue' meant to be queue"),
    (CLEAN.replace("16Gi", "16 GB"), "GB can mean GiB, in powers of 1,024, or powers of 1,000"),
    (CLEAN.replace("memory", "CPU"), "columns 8 and 9 are both cpu"),
    (CLEAN.replace("tenant", "tennant"), "'tennant' meant to be tenant"),
    ("name,namespace,queue,start,end\n", "no column is a resource"),
    (CLEAN.replace(GPU, "GPU hours"), "line 2, column 'GPU hours': this looks like an amount"),
    (f"{FIRST}\n{HEADER}\n{SECOND}\n", "line 1: a row of data is above the header"),
    (CLEAN.replace("1.5", "1,5"), "line 2: 11 cells, but the header has 10"),
    (CLEAN[:-20], "line 3: 5 cells"),
    (CLEAN.replace("café", '"café'), "line 2: a quotation mark is unclosed"),
    (CLEAN + "x" * 70_000, "line 4: the row is longer than the limit"),
    (CLEAN + "Other,,,,,,,1201.5,,8\n", "line 4, column namespace: it is empty"),
    (CLEAN.encode("cp1252"), "line 2, column name: 'caf\ufffd' is in another encoding"),
    (CLEAN.replace("café", "a\0"), "column name: 'a\\x00' holds a line break, tab or other"),
    (CLEAN.replace("Lab", "#N/A"), "column tenant: '#N/A' is a spreadsheet's error"),
    (CLEAN.replace("Lab", "x" * 64), "longer than the limit of 63"),
    (CLEAN.replace(",,,1200", ",LAB,,1200"), "line 3, column tenant: 'LAB' is 'Lab' elsewhere"),
    (CLEAN.replace("speech/asr", "vision/asr"), "line 3, column queue"),
    (CLEAN.replace("03-15", "03-13"), "column end: 2026-03-13T10:30:00Z is before"),
    (CLEAN.replace("2026-03-15", "2027-03-15"), "column end: 2027-03-15T10:30:00Z is in the fut"),
]


@pytest.mark.parametrize(("content", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_bad_file_names_the_cause(content, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        rows_of(content)


def test_bad_rows_are_reported_together_by_the_line_they_start_on():
    bad = FIRST.replace("16Gi", "16GB")
    with pytest.raises(InputError) as caught:
        rows_of(f'{HEADER},note\n{FIRST},"two\nlines"\n' + f"{bad},\n" * 500)
    lines = re.findall(r"line (\d+), column memory", str(caught.value))
    assert lines == [str(number) for number in range(4, 24)]


def test_an_encoding_can_be_named():
    assert rows_of(CLEAN.encode("cp1252"), encoding="cp1252")[0].name == "café"
    for name in ("no-such", "hex", "utf-16"):
        with pytest.raises(InputError, match=name):
            rows_of(CLEAN, encoding=name)


def test_a_resource_keeps_or_regains_its_case():
    name = "huawei.com/Ascend910"
    assert name in rows_of(CLEAN.replace(GPU, name))[0].fact.resources
    shouted = CLEAN.replace(GPU, name.upper())
    assert name in rows_of(shouted, {"resource": [name]})[0].fact.resources


NEW_YORK = {"tz": "America/New_York"}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("2026-03-02 09:00:00.9", {}, "2026-03-02T09:00Z"),
        ("2026/03/02 9:00", {"date_order": "dmy"}, "2026-03-02T09:00Z"),
        ("2026-03-02", NEW_YORK, "2026-03-02T05:00Z"),
        ("2026-03-02T09:00:00Z", NEW_YORK, "2026-03-02T09:00Z"),
        ("2026-03-02 09:00:00 UTC", NEW_YORK, "2026-03-02T09:00Z"),
        ("2026-03-02 09:00 GMT+3", {}, "2026-03-02T06:00Z"),
        ("1772442000", NEW_YORK, "2026-03-02T09:00Z"),
        ("31.01.2026 09:00", {}, "2026-01-31T09:00Z"),
        ("1/31/2026 9:00 PM", {}, "2026-01-31T21:00Z"),
        ("01/02/2026", {"date_order": "dmy"}, "2026-02-01T00:00Z"),
        ("1/2/26 9:00", {"date_order": "mdy"}, "2026-01-02T09:00Z"),
        ("Mon, 2 Mar 2026 09:00:00 +0530", {}, "2026-03-02T03:30Z"),
        ("2026-11-01 01:30", {**NEW_YORK, "dst": "earlier"}, "2026-11-01T05:30Z"),
        ("2026-11-01 01:30", {**NEW_YORK, "dst": "later"}, "2026-11-01T06:30Z"),
        ("2026-03-08 02:30", {**NEW_YORK, "dst": "later"}, "2026-03-08T07:30Z"),
    ],
)
def test_times(text, options, expected):
    assert read_time(text, spelling(**options)) == datetime.fromisoformat(expected).timestamp()


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("01/02/2024", {}, "2024-01-02 or 2024-02-01; say which with --date-order"),
        ("13/02/2024", {"date_order": "mdy"}, "not a date in the order mdy"),
        ("2024-13-02 09:00", {}, "not a time"),
        ("2024/13/02 09:00", {}, "not a time"),
        ("2026-11-01 01:30", NEW_YORK, "happened twice in America/New_York.*--dst"),
        ("2026-03-08 02:30", NEW_YORK, "never happened.*--dst"),
        ("2026-03-02 09:00 CST", {}, "CST does not name one time zone"),
        ("2026-03-02 09.30", {}, "not a time"),
        ("46083.375", {}, "serial date"),
        ("March 2026", {}, "lacks its day"),
        ("09:00", {}, "not a time"),
        ("0001-01-01T00:00:00Z", {}, "never set"),
        ("2 Mar 99999999999999999999", {}, "not a time"),
    ],
)
def test_times_that_cannot_be_sure(text, options, cause):
    with pytest.raises(InputError, match=cause):
        read_time(text, spelling(**options))


@pytest.mark.parametrize(
    ("text", "decimal", "delimiter", "expected"),
    [
        ("1.234", None, ",", "1.234"),
        ("1.234", "comma", ";", "1234"),
        ("1.234", "point", ";", "1.234"),
        ("1,234", "point", ",", "1234"),
        ("0.125", None, ";", "0.125"),
        ("1.234,5", None, ";", "1234.5"),
        ("1,234.5", None, ",", "1234.5"),
        ("1.234.567", None, ";", "1234567"),
        ("1,5Ki", None, ";", "1536"),
        (".5", None, ",", "0.5"),
        ("1E", None, ",", "1" + "0" * 18),
    ],
)
def test_amounts(text, decimal, delimiter, expected):
    assert read_amount(text, Notation(delimiter, decimal)) == expected


@pytest.mark.parametrize(
    ("text", "resource", "delimiter", "cause"),
    [
        ("1.234", "cpu", ";", "1.234 or 1234; say which with --decimal"),
        ("1,234", "cpu", ",", "1.234 or 1234; say which with --decimal"),
        ("1 2", "cpu", ",", "not a number"),
        ("-1", "cpu", ",", "negative"),
        ("NaN", "cpu", ",", "not a Kubernetes quantity"),
        ("1K", "cpu", ",", "not a Kubernetes quantity"),
        ("16384", "memory", ",", "means 16384 bytes; add its unit"),
        ("512m", "memory", ",", "means 0.512 bytes"),
    ],
)
def test_amounts_that_cannot_be_sure(text, resource, delimiter, cause):
    with pytest.raises(InputError, match=cause):
        read_amount(text, Notation(delimiter), resource == "memory")


@pytest.mark.parametrize(
    ("text", "notation", "expected"),
    [
        ("64G", Notation(), 64 * 10**9),
        ("64G", Notation(is_slurm=True), 64 * 2**30),
        ("64 gib", Notation(), 64 * 2**30),
        ("64 GB", Notation(byte_units="binary"), 64 * 2**30),
        ("64 GB", Notation(byte_units="decimal"), 64 * 10**9),
    ],
)
def test_bytes(text, notation, expected):
    assert read_amount(text, notation, True) == str(expected)


@pytest.mark.parametrize(
    ("text", "unit", "seconds"),
    [
        *(("3:30:00", "", 12600), ("2-03:00:00", "", 183600), ("100:00:01", "", 360001)),
        *(("3h30m", "", 12600), ("1.5 hours", "", 5400), ("P1DT30M", "", 88200)),
        *(("1,5", "h", 5400), ("0.3333333", "h", 1200), ("90", "s", 90), ("2h", "s", 7200)),
    ],
)
def test_durations(text, unit, seconds):
    assert read_duration(text, Notation(), unit) == seconds


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *(("90", "can be seconds, minutes or hours"), ("1:30", "can be hours or minutes")),
        *((text, "not a duration") for text in ("-1h", "P1M", "1e9", "nan", "9" * 70 + "h")),
    ],
)
def test_durations_that_cannot_be_sure(text, cause):
    with pytest.raises(InputError, match=cause):
        read_duration(text, Notation())


def dated(*days):
    return "name,namespace,start,duration,gpus\n" + "".join(f"a,b,{day},1h,1\n" for day in days)


def test_other_rows_settle_the_date_order():
    for days in ("02/03/2026", "13/03/2026"), ("3/2/26", "3/13/26", "1/31/26"):
        first, second, *_ = rows_of(dated(*days))
        assert (first.fact.start, second.fact.start) == (at(24), at(12 * 24))
        assert first.fact.queue == "default"
    with pytest.raises(InputError, match="02/03/2026 can be 2026-02-03 or 2026-03-02"):
        rows_of(dated("02/03/2026", "01/03/2026"))


@pytest.mark.parametrize(
    "days",
    [
        ("13/03/2026", "01/02/2026", "03/14/2026"),
        ("13/03/2026", "2026-01-02"),
        ("2026-01-02", "13/03/2026"),
    ],
)
def test_a_file_that_mixes_date_orders_is_refused(days):
    with pytest.raises(InputError, match="the file mixes date orders"):
        rows_of(dated(*days))


def test_options_supply_what_a_file_calls_otherwise():
    content = CLEAN.replace("namespace", "Team").replace("H100", "h100")
    rows = rows_of(content, renames={"team": "namespace", "h100": "H100"})
    assert [(row.namespace, row.name, row.fact) for row in rows] == EXPECTED
    [row] = rows_of("name,start,end,gpus\na,2026-03-01,2026-03-02,1", namespace="vision")
    assert row.namespace == "vision"
