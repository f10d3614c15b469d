"""Numbers as people and spreadsheets write them. One that could mean two things is refused."""

import re
from collections.abc import Callable
from decimal import Decimal

GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<gap>[.,' ])\d{3}(?:(?P=gap)\d{3})*(?P<tail>(?!(?P=gap))[.,]\d+)?", re.ASCII)
PLAIN = re.compile(r"[+-]?(\d{1,30}[.,]?\d{0,30}|[.,]\d{1,30})([eE][+-]?\d{1,2})?", re.ASCII)
TYPOGRAPHY = str.maketrans("\u2212\u2019\u00a0\u202f\u2009", "-'   ")


def _readings(text: str) -> tuple[Decimal | None, Decimal | None]:
    """Its value if the mark in it is a decimal point, and its value if the mark sets off thousands."""
    decimal = Decimal(text.replace(",", ".")) if PLAIN.fullmatch(text) else None
    match = GROUPED.fullmatch(text) if len(text) < 60 else None
    return decimal, Decimal(text.replace(match["gap"], "").replace(",", ".")) if match else None


def looks_like_one(text: str) -> bool:
    return _readings(text.translate(TYPOGRAPHY)) != (None, None)


def number(text: str, point: str | None, whole: bool = False, fits: Callable[[float], bool] = bool) -> int | float:
    """`point` is the file's decimal mark, where its separator implies one. `fits` rules out absurd readings."""
    decimal, grouped = _readings(text.translate(TYPOGRAPHY))
    if whole and decimal is not None and int(decimal.as_tuple().exponent) > 0:
        raise ValueError(
            f"'{text}' may have lost digits in a spreadsheet. Format the column as text, and type them all."
        )
    found = [value for value in (decimal, grouped) if value is not None and not (whole and value != int(value))]
    if not found:
        raise ValueError(f"'{text[:40]}' is not a {'whole ' * whole}number.")
    if len(found) == 2:
        found = [value for value in found if fits(float(value))] or found[:1]
    if len(found) == 2:
        if not point or (point in text) == whole:
            small = int(found[0]) if whole else f"{text}0"
            raise ValueError(f"'{text}' could be {found[0].normalize():f} or {found[1]}. Write {small} or {found[1]}.")
        found = found[1:] if whole else found[:1]
    return int(found[0]) if found[0] == int(found[0]) and (whole or text.lstrip("+-").isdigit()) else float(found[0])
