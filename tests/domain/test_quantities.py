import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queueledger.domain.errors import InputError
from queueledger.domain.quantities import (
    NANO,
    decimal_text,
    parse_quantity,
    parse_resources,
    quantity_text,
)


@pytest.mark.parametrize(
    ("text", "units"),
    [
        ("1E", "1000000000000000000"),
        ("10P", "10000000000000000"),
        ("1.", "1"),
        (".5", "0.5"),
        ("5n", "0.000000005"),
        ("1e3", "1000"),
        ("1E3", "1000"),
        ("1.5Gi", "1610612736"),
        ("100m", "0.1"),
        ("+2k", "2000"),
        ("-0", "0"),
        ("0.1n", "0.000000001"),
    ],
)
def test_quantities_are_exact(text, units):
    assert decimal_text(parse_quantity(text)) == units


@pytest.mark.parametrize(
    "text", ["1K", "0.1mi", "-1", "", " 1", "1\n", "1e999999999", "1e31", "\u0661", "1e1.5", "Gi"]
)
def test_a_bad_quantity_is_refused_with_its_field(text):
    with pytest.raises(InputError, match=r"^spec\.capability\[cpu\]: "):
        parse_resources({"cpu": text}, "spec.capability")


@settings(derandomize=True)
@given(st.integers(0, 10**30 * NANO) | st.integers(0, 4096).map(lambda gib: gib * 2**30 * NANO))
def test_written_amounts_read_back(amount):
    assert parse_quantity(decimal_text(amount)) == parse_quantity(quantity_text(amount)) == amount
