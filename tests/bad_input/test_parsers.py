"""Whatever a parser is given, it gives the right value or an error that is meant for a person."""

import gzip
import io
import json
from contextlib import suppress
from decimal import ROUND_CEILING, Context, Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from queueledger.audit.archive import Archive, verify_archive, write_archive
from queueledger.billing.importing.cells import Spelling
from queueledger.billing.importing.csv_reader import Sheet
from queueledger.billing.importing.rows import Rows
from queueledger.domain.accounting.events import Observation, read_event, write_event
from queueledger.domain.errors import InputError, QueueledgerError
from queueledger.domain.instants import FOREVER, moment_of, zone_named
from queueledger.domain.periods import MAX_STEPS, boundaries, window
from queueledger.domain.pricing.money import parse_minor
from queueledger.domain.quantities import decimal_text, parse_quantity, quantity_text
from queueledger.domain.queues.references import QueueRef, mirror_name
from tests.bad_input.support import ODD_TEXT, TEXTS, every_kind, seeded, spoil
from tests.support.story import at

FACTORS = {"": 1, "m": "0.001", "n": "1e-9", "k": 1000, "E": "1e18", "Ki": 1024, "Ei": 2**60}
FACTORS |= {"e3": 1000, "E-12": "1e-12", "e999": "1e999"}
NAMES = st.sampled_from(["a", "a-b", "b", "a" * 29, "a" * 30, "a" * 62 + "b", "a" * 63])
CSV = (
    "name,namespace,queue,start,end,tenant,node_class,cpu,memory\n"
    "one,vision,default,2026-03-14 09:00:00,2026-03-15T10:30:00+02:00,Lab,H100,1.5,16Gi\n"
)


@st.composite
def damaged(draw, content):
    """With a few stretches replaced."""
    scraps = st.sampled_from([text.encode(errors="replace") for text in [*TEXTS, *'",;\r']])
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        scrap = draw(st.binary(max_size=3) | scraps)
        content = content[:start] + scrap + content[start + draw(st.integers(0, 12)) :]
    return content


@seeded(150)
@given(st.integers(0, 10**25), st.integers(0, 10**12), st.sampled_from(sorted(FACTORS)))
def test_a_quantity_is_exact_or_over_the_limit(whole, fraction, suffix):
    number, exact = f"{whole}.{fraction}", Context(prec=2000)
    units = exact.multiply(Decimal(number), Decimal(FACTORS[suffix]))
    if units > 10**30:
        with pytest.raises(InputError, match="limit of 1e30"):
            parse_quantity(number + suffix)
    else:
        nano = exact.scaleb(units, 9).to_integral_value(ROUND_CEILING)
        assert parse_quantity(number + suffix) == nano


@seeded(200)
@given(st.text("0123456789.+-eEKMGimn _/\n\0\u0663", max_size=8) | st.sampled_from(TEXTS))
def test_any_text_that_is_a_quantity_can_be_written_and_read_again(text):
    with suppress(InputError):
        amount = parse_quantity(text)
        assert text.isascii() and text == text.strip()
        assert {parse_quantity(write(amount)) for write in (decimal_text, quantity_text)} == {
            amount
        }


@pytest.mark.parametrize("text", ["1/0", "1/2", "NaN", "1e999999999", "1_0", "\u0663", "", "1\n"])
def test_money_is_a_plain_decimal(text):
    with pytest.raises(InputError, match="not a decimal number"):
        parse_minor(text, "USD")


@seeded(60)
@given(NAMES, NAMES, st.lists(NAMES, min_size=1, max_size=3).map(".".join), st.sampled_from(TEXTS))
def test_a_reference_leads_to_its_own_namespace_or_stays_as_it_is(home, other, name, junk):
    mirror = mirror_name(home, name)
    assert len(mirror) <= 63
    assert str(QueueRef.from_workload(home, mirror, [name])) == f"{home}/{name}"
    assert other == home or str(QueueRef.from_workload(other, mirror, [name])) == mirror
    assert str(QueueRef.from_workload(home, f"namespace/{junk}")) == f"{home}/{junk}"


@seeded(200)
@given(st.sampled_from([message.payload for message in every_kind()]).flatmap(damaged))
def test_a_damaged_event_is_refused_or_can_be_written_and_read_again(payload):
    try:
        data = read_event(payload).data
    except InputError:
        return
    assert read_event(write_event(data, id="1", cluster="c", time=moment_of(0))).data == data


def test_only_a_real_nul_is_taken_for_one():
    fact = read_event(every_kind()[0].payload).data.fact

    def named(name):
        seen = Observation("uid", name, 0, fact)
        return read_event(write_event(seen, id="1", cluster="c", time=moment_of(0))).data.name

    assert named(ODD_TEXT) == ODD_TEXT
    for name in ("\0", "\\\0", "\\\\\0"):
        with pytest.raises(InputError, match="NUL"):
            named(name)


@seeded(300)
@given(
    damaged(CSV.encode()),
    st.sampled_from([None, None, None, "utf-16", "utf-7", "idna", "hex", "unicode_escape"]),
)
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_a_damaged_import_is_refused_or_gives_rows_that_the_log_takes(content, encoding):
    try:
        sheet = Sheet(io.BytesIO(content), encoding)
        rows = list(Rows(sheet, Spelling(zone_named("Asia/Tokyo")), {}, now=at(1000)))
    except InputError:
        return
    for _, namespace, name, fact in rows:
        seen = Observation("uid", name, 0, fact, namespace)
        assert read_event(write_event(seen, id="1", cluster="c", time=moment_of(0))).data == seen
        assert 0 <= fact.start <= fact.end <= at(1001)


@seeded(100)
@given(
    *[st.none() | st.sampled_from(TEXTS) | st.datetimes().map(str)] * 2,
    st.sampled_from([None, "day", "month"]),
    st.sampled_from(["UTC", "Pacific/Kiritimati", "America/Sao_Paulo"]),
)
def test_a_window_is_refused_or_cut_into_a_bounded_number_of_steps(start, end, step, zone):
    try:
        first, last = window(start, end, None, zone_named(zone), at(0))
        cuts = boundaries(first, min(last, first + 10**8), step, zone_named(zone))
    except InputError:
        return
    assert cuts == sorted(set(cuts)) and len(cuts) <= MAX_STEPS + 1 and 0 <= first < last < FOREVER


async def test_a_damaged_archive_is_refused_or_gives_the_same_events(ledger, tmp_path):
    await ledger.log.append(every_kind()[:6])
    packed = b"".join([chunk async for chunk in write_archive(ledger.database)])
    plain, path = gzip.decompress(packed), tmp_path / "archive"
    lines = [json.loads(line) for line in plain.splitlines()]

    def events(content):
        path.write_bytes(content)
        with Archive.open(path) as archive:
            return [row.payload for page in archive.pages() for row in page]

    def with_odd_fields(chance):
        return "".join(f"{json.dumps(line)}\n" for line in spoil(lines, chance)).encode()

    expected = events(packed)
    assert len(expected) == 6 and verify_archive(path).digest

    @seeded(150)
    @given(damaged(packed) | damaged(plain) | st.randoms(use_true_random=True).map(with_odd_fields))
    def check(content):
        with suppress(QueueledgerError):
            assert events(content) == expected

    check()
