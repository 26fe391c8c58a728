"""Chooses the type for a column of numbers, so that each of them reads back as it was written."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from icefeed.schema.types import BIGINT, DOUBLE, STRING, Scalar
from icefeed.schema.values import DIGITS_OF_A_DOUBLE, fits

# This is narrower than what the types accept, because 00123 and +4930123 are codes.
_NUMERAL = re.compile(
    r"-?(?=\.?\d)(?P<whole>0|[1-9]\d*)?(?:\.(?P<places>\d+))?(?P<exponent>[eE][+-]?\d+)?", re.ASCII
)
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_WIDEST_DECIMAL = 38
_DIGITS_OF_A_BIGINT = 18
_MOST_SPARE_PLACES = 18
# A column with fixed places is expected to reach at least so many digits before its point.
_FEWEST_WHOLE_DIGITS = 5
_DIGITS_TO_GROW = 3


@dataclass(frozen=True)
class Numerals(Scalar):
    """What the numbers of a column need of their type.

    It stands in for a type until all of them have been seen. `decided` then gives the real one.
    """

    name: str = "number"
    whole_digits: int = 0
    """The most digits that a number has before its point."""
    places: frozenset[int] = frozenset()
    """Each count of digits that some number has after its point."""
    is_padded: bool = False
    """Whether some fraction ends in a zero, as no printed double does."""
    is_scientific: bool = False
    """Whether some number has an exponent, or is not finite."""
    fit_bigint: bool = True
    """Whether a bigint holds every one of the numbers."""
    fit_double: bool = True
    """Whether every one of the numbers reads back from a double as it was written."""

    def merged(self, other: "Numerals") -> "Numerals":
        return Numerals(
            whole_digits=max(self.whole_digits, other.whole_digits),
            places=self.places | other.places,
            is_padded=self.is_padded or other.is_padded,
            is_scientific=self.is_scientific or other.is_scientific,
            fit_bigint=self.fit_bigint and other.fit_bigint,
            fit_double=self.fit_double and other.fit_double,
        )

    def decided(self) -> Scalar:
        """Returns the type that holds these numbers exactly, and is likely to hold later ones."""
        if self.fit_bigint:
            return BIGINT
        if self.fit_double and not self._will_outgrow_a_double():
            return DOUBLE
        scale = max(self.places, default=0)
        spare = _WIDEST_DECIMAL - self.whole_digits - scale
        if self.is_scientific or spare < 0 or scale == 0:  # Whole numbers so long are codes.
            return STRING
        if len(self.places) > 1:  # Their writer drops zeros, so later ones may have more places.
            scale = max(scale, min(scale + spare // 2, _MOST_SPARE_PLACES))
        return Scalar("decimal", _WIDEST_DECIMAL, scale)

    def _will_outgrow_a_double(self) -> bool:
        """Whether the numbers come from a database's decimal that leaves a double little room."""
        if self.is_scientific or not self.is_padded or len(self.places) > 1:
            return False
        digits = max(self.whole_digits, _FEWEST_WHOLE_DIGITS) + max(self.places)
        return DIGITS_OF_A_DOUBLE < digits + _DIGITS_TO_GROW <= _WIDEST_DECIMAL


def measure_numerals(texts: Iterable[str]) -> Numerals | None:
    """Returns what these numbers need of a type, or None if some text is not a plain number."""
    whole_digits = 0
    places = set()
    is_padded = is_scientific = False
    fit_bigint = fit_double = True
    for text in texts:
        if text in _NOT_FINITE:
            is_scientific = True
            continue
        if not (parts := _NUMERAL.fullmatch(text)):
            return None
        whole = len(parts["whole"] or "")
        fraction = parts["places"] or ""
        whole_digits = max(whole_digits, whole)
        places.add(len(fraction))
        is_padded |= len(fraction) > 1 and fraction.endswith("0")
        is_scientific |= bool(parts["exponent"])
        if fit_bigint and whole > _DIGITS_OF_A_BIGINT:
            fit_bigint = fits(text, BIGINT)
        if fit_double and (parts["exponent"] or whole + len(fraction) > DIGITS_OF_A_DOUBLE):
            fit_double = whole <= DIGITS_OF_A_DOUBLE and fits(text, DOUBLE, exact=True)
    return Numerals(
        whole_digits=whole_digits,
        places=frozenset(places),
        is_padded=is_padded,
        is_scientific=is_scientific,
        fit_bigint=fit_bigint and places == {0} and not is_scientific,
        fit_double=fit_double,
    )
