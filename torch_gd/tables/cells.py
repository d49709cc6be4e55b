"""Parse the text of one cell as a missing value, a number or a word."""

import re
import unicodedata
from collections.abc import Iterable

MISSING_MARKERS = frozenset(
    {"", "?", "na", "n/a", "n.a.", "n.a", "nan", "-nan", "null", "<na>", "nat", "\\n"}
    | {"#n/a", "#na", "#nv", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
# The additional markers are valid levels of a categorical column, such as the garage type "None".
MISSING_NUMBER_MARKERS = MISSING_MARKERS | {"none", "nil", "missing", "-", "--", "---", "–", "—", ".", "..", "..."}
BOOLEAN_VALUES = {"false": 0.0, "true": 1.0}

# Deletes zero-width characters, and maps full-width forms to ASCII.
_NORMALIZATION_TABLE: dict[int, int | None] = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))
_NORMALIZATION_TABLE |= {code_point: code_point - 0xFEE0 for code_point in range(0xFF01, 0xFF5F)}
_FULL_WIDTH_CURRENCIES = str.maketrans("￥￡￦", "¥£₩")
_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺]|USD|EUR|GBP|CHF)"
_NUMBER_BY_DECIMAL_MARK = {
    mark: re.compile(
        rf"(?P<sign>[-+]?)(?:(?P<prefix>{_CURRENCY}) ?(?P<inner_sign>-?))?"
        rf"(?=[{mark}]?\d)(?P<integer>\d*|[1-9]\d{{0,2}}(?P<group>[{group_mark} '’])(?:\d{{2,3}}(?P=group))*\d{{3}})"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<exponent>[eE][-+]?\d+)?(?: ?(?P<suffix>%|{_CURRENCY}))?",
        re.ASCII,
    )
    for mark, group_mark in (".,", ",.")
}
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE | re.ASCII)
# One word such as kg, km/h, m2 or 万, or two as in sq ft. The suffixes of 2nd and 5pm are not units.
_UNIT = r"(?!(?:st|nd|rd|th|[aApP][mM])$)(?:(?:sq|cu)\.? )?(?:[^\W\d_]|[°℃℉㎡])(?:[^\W\d_]|/\d*){0,11}[23]?\.?"
_QUANTITY = re.compile(rf"(.*\d) ?({_UNIT})")


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC, with whitespace collapsed. A normalized cell is called a label."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_NORMALIZATION_TABLE)
    return " ".join(text.split())


def fold_text(text: str) -> str:
    """Return `text` normalized and case-folded, for comparing names."""
    return normalize_text(text).casefold()


def parse_number(label: str, decimal_mark: str) -> tuple[float, str] | None:
    """Return the value and the unit (a currency, "%" or "") of `label`, or None if it is not a number."""
    if not label.isascii():
        label = label.replace("−", "-").replace("–", "-").translate(_FULL_WIDTH_CURRENCIES)
    label = label.removeprefix("'")
    if label.startswith("(") and label.endswith(")"):  # accounting notation for a negative number
        label = "-" + label[1:-1]
    elif label.endswith("-"):
        label = "-" + label[:-1]
    match = _NUMBER_BY_DECIMAL_MARK[decimal_mark].fullmatch(label)
    if not match:
        return (float(label), "") if _INFINITY.fullmatch(label) else None
    integer = match["integer"].replace(match["group"], "") if match["group"] else match["integer"]
    sign = "-" if match["sign"] == "-" or match["inner_sign"] else ""
    value = float(f"{sign}{integer}.{match['fraction'] or 0}{match['exponent'] or ''}")
    unit = match["prefix"] or match["suffix"] or ""
    return value / 100 if unit == "%" else value, unit


def parse_quantity(label: str, decimal_mark: str) -> tuple[float, str] | None:
    """Parse `label` like `parse_number`, but also accept a word as the unit, as in 1248 CC."""
    if number := parse_number(label, decimal_mark):
        return number
    match = _QUANTITY.fullmatch(label) if len(label) < 60 else None
    if match and (number := parse_number(match[1], decimal_mark)) and not number[1]:
        return number[0], match[2]
    return None


def is_number(label: str) -> bool:
    """Return whether `label` is a number with either decimal mark."""
    return bool(parse_number(label, ".") or parse_number(label, ","))


def is_word(label: str) -> bool:
    """Return whether `label` is neither a number nor a marker of a missing number."""
    return label.casefold() not in MISSING_NUMBER_MARKERS and not is_number(label)


def detect_decimal_mark(cells: Iterable[str]) -> str:
    """Return the decimal mark of the unambiguous cells (1,5 but not 1,500), or "" if they have none or both."""
    detected = set()
    for cell in cells:
        if "," in cell or cell.count(".") > ("." in detected):
            marks = [mark for mark in ".," if parse_quantity(normalize_text(cell), mark)]
            if len(marks) == 1:
                detected.add(marks[0])
    return detected.pop() if len(detected) == 1 else ""
