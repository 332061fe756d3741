"""Lengths of time. What has two readings is refused, not guessed."""

import re
from fractions import Fraction

from pytimeparse2 import parse

from queueledger.billing.importing.amounts import Notation, read_number
from queueledger.billing.importing.cells import MAX_CELL, quoted
from queueledger.domain.errors import InputError
from queueledger.domain.instants import DAY, HOUR

SECONDS_IN = {
    **dict.fromkeys(("ms", "milliseconds"), Fraction(1, 1000)),
    **dict.fromkeys(("s", "sec", "secs", "seconds"), Fraction(1)),
    **dict.fromkeys(("min", "mins", "minutes"), Fraction(60)),
    **dict.fromkeys(("h", "hr", "hrs", "hours"), Fraction(HOUR)),
    **dict.fromkeys(("d", "days"), Fraction(DAY)),
}
"""The units that a column's name may give."""

_NUMBER = re.compile(r"[0-9][0-9.,' ]*")
_TWO_PARTS = re.compile(r"[0-9]+:[0-9.]+")
_SLURM_DAYS = re.compile(r"^([0-9]+)-(?=[0-9]+:[0-9]+:)")
_ISO = re.compile(r"^P([0-9]+D)?(T|$)")
_MAX_SECONDS = 100 * 366 * DAY


def read_duration(text: str, notation: Notation, unit: str = "") -> int:
    """In seconds, to the nearest one. `unit` is its column's."""
    seconds: object = None
    if len(text) > MAX_CELL:
        pass
    elif _NUMBER.fullmatch(text):
        if not unit:
            raise InputError(
                f"{quoted(text)} can be seconds, minutes or hours; name the column "
                "duration_s, duration_min or duration_h, in the file or with --rename"
            )
        seconds = Fraction(read_number(text, notation)) * SECONDS_IN[unit]
    elif _TWO_PARTS.fullmatch(text) and not notation.is_slurm:
        raise InputError(f"{quoted(text)} can be hours or minutes; write it as hh:mm:ss")
    elif re.search("[0-9](:| ?[a-df-zA-DF-Z])", text):
        seconds = parse(_ISO.sub(r"\1", _SLURM_DAYS.sub(r"\1d ", text)))
    if not (isinstance(seconds, int | float | Fraction) and 0 <= seconds < _MAX_SECONDS):
        raise InputError(f"{quoted(text)} is not a duration such as 3:30:00 or 3h30m")
    return round(seconds)
