"""Numbers as people and spreadsheets write them. One that could mean two things is refused."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

GROUPED = re.compile(
    r"""[+-]? [1-9]\d{0,2}
        (?P<gap>[.,'\ ]) \d{3} (?:(?P=gap) \d{3})*  # Thousands, all set off by the same mark.
        (?:(?!(?P=gap)) [.,] \d+)?                  # Decimals, after another mark.
    """,
    re.ASCII | re.VERBOSE,
)
PLAIN = re.compile(r"[+-]?(\d{1,30}[.,]?\d{0,30}|[.,]\d{1,30})([eE][+-]?\d{1,2})?", re.ASCII)
TYPOGRAPHY = str.maketrans("\u2212\u2019\u00a0\u202f\u2009", "-'   ")
"""A typeset minus, apostrophe and spaces, as their ASCII kin."""
LONGEST_GROUPED = 59


@dataclass(frozen=True)
class _Readings:
    """`1.500` is 1.5 if its mark is a decimal point, and 1500 if the mark sets off thousands."""

    as_decimal: Decimal | None
    as_grouped: Decimal | None


def _readings(text: str) -> _Readings:
    text = text.translate(TYPOGRAPHY)
    as_decimal = Decimal(text.replace(",", ".")) if PLAIN.fullmatch(text) else None
    grouped = GROUPED.fullmatch(text) if len(text) <= LONGEST_GROUPED else None
    as_grouped = Decimal(text.replace(grouped["gap"], "").replace(",", ".")) if grouped else None
    return _Readings(as_decimal, as_grouped)


def is_number(text: str) -> bool:
    return _readings(text) != _Readings(None, None)


def number(
    text: str, decimal_mark: str | None, *, whole: bool = False, fits: Callable[[float], bool] = lambda _: True
) -> int | float:
    """Parse a number.

    `decimal_mark` is the file's, where its separator implies one. `fits` rules out absurd readings.
    """
    readings = _readings(text)
    if whole and readings.as_decimal is not None and int(readings.as_decimal.as_tuple().exponent) > 0:
        advice = "Format the column as text, and type them all."
        raise ValueError(f"'{text}' may have lost digits in a spreadsheet. {advice}")

    values = [value for value in (readings.as_decimal, readings.as_grouped) if value is not None]
    if whole:
        values = [value for value in values if value == int(value)]
    if not values:
        kind = "whole number" if whole else "number"
        raise ValueError(f"'{text[:40]}' is not a {kind}.")

    value = values[0] if len(values) == 1 else _choose(text, values, decimal_mark, whole=whole, fits=fits)
    only_digits = text.lstrip("+-").isdigit()
    return int(value) if whole or only_digits else float(value)


def _choose(
    text: str, values: list[Decimal], decimal_mark: str | None, *, whole: bool, fits: Callable[[float], bool]
) -> Decimal:
    """Pick between the two readings of a number such as `1.500`, or refuse it."""
    as_decimal, as_grouped = values
    if not fits(float(as_grouped)):
        return as_decimal
    if not fits(float(as_decimal)):
        return as_grouped
    # The file's own decimal mark settles it, but only where that gives the kind of number that the column takes.
    if decimal_mark and whole and decimal_mark not in text:
        return as_grouped
    if decimal_mark and not whole and decimal_mark in text:
        return as_decimal
    unambiguous = int(as_decimal) if whole else f"{text}0"
    raise ValueError(
        f"'{text}' could be {as_decimal.normalize():f} or {as_grouped}. Write {unambiguous} or {as_grouped}."
    )
