"""Parse dates and times in common formats as days since 1970-01-01."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import date
from functools import lru_cache

import numpy as np

from torch_gd.errors import DataError
from torch_gd.tables.cells import MISSING_NUMBER_MARKERS, normalize_text
from torch_gd.tables.encoding.spec import POSIX_CENTURY_START, DateInput
from torch_gd.tables.table import Table, as_text
from torch_gd.tables.text_column import TextColumn

MAX_PREFERRED_YEAR = 2049  # among centuries that give equal spans, one that ends by this year is preferred
_EPOCH = date(1970, 1, 1).toordinal()
_YEAR_9999_START = date(9999, 1, 1).toordinal() - _EPOCH
_MONTH_NAMES = [
    "january januar",
    "february februar",
    "march märz mrz",
    "april",
    "may mai",
    "june juni",
    "july juli",
    "august",
    "september sept",
    "october oktober",
    "november",
    "december dezember",
]
_MONTH_NUMBERS = {
    name[:end]: number for number, names in enumerate(_MONTH_NAMES, 1) for name in names.split() for end in (3, None)
}
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_TIME = re.compile(
    r"(?:(?:^|,? |(?<=\d)t|(?<=日))(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?"
    r"|(?<=\d)t(\d\d)(\d\d)(\d\d(?:\.\d+)?)?)"
    r"(?: ?([ap])\.?m\.?)?(?: ?(?:z|utc|gmt))?(?: ?([-+])(\d\d):?(\d\d)?)?$"
)
_YEAR_FIRST = [
    re.compile(r"(\d{4}|10000(?=-01-01))([-/.]) ?(\d\d?)\2 ?(\d\d?)\.?"),
    re.compile(r"(\d{4}) ?([年년]) ?(\d\d?) ?[月월](?: ?(\d\d?) ?[日일]?)?"),
    re.compile(r"((?:19|20)\d\d|9999)()(\d\d)(\d\d)"),
    re.compile(r"((?:19|20)\d\d|9999)([-/])(\d\d)()"),
]
_YEAR_LAST = re.compile(r"^ ?(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)\b", re.MULTILINE)
_MONTH_AND_YEAR = re.compile(r"(\d\d?)/((?:19|20)\d\d|9999)")
_NAMED_MONTH = re.compile(
    r"(?:(\d{1,4})(?:st|nd|rd|th|\.)?[-/ ]?)?([a-zä]{3,9})\.?"
    r"[-/, ]*(\d{1,4})(?:st|nd|rd|th)?(?:[-/, ]+(\d{2,4}))?"
)
_NOT_ISO = re.compile(r"^(?!(?:\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?)?$)", re.MULTILINE)


@lru_cache(2**16)
def _split_date(text: str, day_first: bool) -> tuple[str, int, int] | None:
    """Return the year as it is written, the month and the day, or None if `text` has no date format."""
    text = _WEEKDAY.sub("", text)
    if match := next(filter(None, (pattern.fullmatch(text) for pattern in _YEAR_FIRST)), None):
        year, month, day = match[1], int(match[3]), match[4] or "1"
    elif match := _YEAR_LAST.fullmatch(text):
        year = match[4]
        month = int(match[3] if day_first else match[1])
        day = match[1] if day_first else match[3]
    elif match := _MONTH_AND_YEAR.fullmatch(text):
        year, month, day = match[2], int(match[1]), "1"
    elif (match := _NAMED_MONTH.fullmatch(text)) and match[2] in _MONTH_NUMBERS:
        parts = sorted(filter(None, match.group(1, 3, 4)), key=lambda part: len(part) == 4)
        if len(parts) != 2 and len(parts[0]) != 4:  # "Jan 24" may name a day or a year
            return None
        year, month = parts[-1], _MONTH_NUMBERS[match[2]]
        day = parts[0] if len(parts) == 2 else "1"
    else:
        return None
    return year, month, int(day)


def _expand_year(year: str, century_start: int) -> int:
    """Return `year` as a number. A two-digit year is mapped to the 100 years from `century_start`."""
    return int(year) if len(year) > 2 else century_start + (int(year) - century_start) % 100


@lru_cache(2**16)
def _parse_date(text: str, day_first: bool, century_start: int) -> float:
    """Return the days since 1970-01-01, or NaN if `text` is not a valid date."""
    if not (parts := _split_date(text, day_first)):
        return np.nan
    year = _expand_year(parts[0], century_start)
    try:
        return date(year, *parts[1:]).toordinal() - _EPOCH
    except ValueError:  # 9999-99-99 is a placeholder too, and a time zone can shift 9999-12-31 into the year 10000
        return _YEAR_9999_START if year >= 9999 else np.nan


def find_years(cells: Iterable[str]) -> set[str]:
    """Return the years before 9999 in the dates among `cells`, as they are written."""
    texts = {_TIME.sub("", normalize_text(cell).lower()) for cell in cells}
    dates = set(filter(None, (_split_date(text, True) for text in texts)))
    # 1900 has no 29 February.
    years = {"2000" if year == "00" and {month, day} == {2, 29} else year for year, month, day in dates}
    return {year for year in years if int(year) < 9999}


def choose_century_start(years: Collection[str]) -> int:
    """Return the first of the 100 years that two-digit years map to, such that `years` has its shortest span.

    The 100 years are centered on the span, so that new data slightly outside it stays in the same century.
    """

    def get_cost(start: int) -> tuple[int, bool, int]:
        expanded = [_expand_year(year, start) for year in years]
        return max(expanded) - min(expanded), max(expanded) > MAX_PREFERRED_YEAR, abs(start - POSIX_CENTURY_START)

    if not years:
        return POSIX_CENTURY_START
    short_years = [year for year in years if len(year) <= 2]
    best_start = min(range(1900, 2001), key=get_cost) if short_years else POSIX_CENTURY_START
    expanded = [_expand_year(year, best_start) for year in short_years or years]
    return (min(expanded) + max(expanded) + 1) // 2 - 50


def parse_datetime(
    label: str, day_first: bool, allow_time_only: bool = False, century_start: int = POSIX_CENTURY_START
) -> tuple[float, float]:
    """Return the local time in days since 1970-01-01, or NaN if `label` is not a date, and the UTC offset in days.

    With `allow_time_only`, a time without a date is accepted too.
    """
    text = label.lower()
    time_match = _TIME.search(text)
    if not time_match:
        return _parse_date(text, day_first, century_start), 0.0
    hours, minutes, seconds = time_match.group(1, 2, 3) if time_match[1] else time_match.group(4, 5, 6)
    hour = int(hours) % 12 + 12 * (time_match[7] == "p") if time_match[7] else int(hours)
    if hour > 24 or int(minutes) > 59:
        return np.nan, 0.0
    time = (3600 * hour + 60 * int(minutes) + float((seconds or "0").replace(",", "."))) / 86400
    utc_offset = 0.0
    if sign := time_match[8]:
        utc_offset = (60 * int(time_match[9]) + int(time_match[10] or 0)) / (1440 if sign == "+" else -1440)
    day = (
        0
        if allow_time_only and not time_match.start()
        else _parse_date(text[: time_match.start()], day_first, century_start)
    )
    return time + day, utc_offset


def is_date(label: str, allow_time_only: bool = False) -> bool:
    """Return whether `label` is a date in either order of day and month."""
    return any(not np.isnan(parse_datetime(label, day_first, allow_time_only)[0]) for day_first in (True, False))


def find_day_orders(cells: Iterable[str]) -> set[bool] | None:
    """Return the values of `day_first` that `cells` allow, or None if the order does not matter."""
    matches = set(_YEAR_LAST.findall("\n".join(cells)))
    pairs = {(int(first), int(second)) for first, _, second, _ in matches if int(first) != int(second)}
    if not pairs:
        return None
    day_first_count = sum(first > 12 for first, _ in pairs)
    month_first_count = sum(second > 12 for _, second in pairs)
    # If both find_day_orders occur, the more frequent one wins, so that the error names a cell with the other.
    return {day_first_count >= month_first_count} if day_first_count or month_first_count else {True, False}


def compute_date_part(table: Table, index: int, date_input: DateInput) -> np.ndarray:
    """Return each row's trend in days, or its month (1–12), weekday (Monday is 1) or hour; NaN if missing.

    The trend is in UTC if the cell has a time zone. The other parts are in local time.
    """
    column = table.columns[index]
    part = date_input.part
    if not isinstance(column, TextColumn) and column.dtype.kind == "M":
        days = _convert_to_days(column)
        utc_offset = np.zeros(1)
    else:
        text = as_text(column)
        day_first = date_input.day_first if table.day_first is None else table.day_first
        days, utc_offset = _parse_cells(table, index, text, day_first, date_input.century_start)[:, text.codes]
    if date_input.year_9999_is_missing:
        days[days >= _YEAR_9999_START] = np.nan
    if part == "trend":
        return days - utc_offset
    hours = np.floor(np.nan_to_num(days) * 24 + 1e-7).astype(np.int64)  # 7/24 × 24 may round to less than 7
    if part == "month":
        values = hours.astype("M8[h]").astype("M8[M]").astype(np.int64) % 12 + 1
    else:
        values = hours % 24 if part == "hour" else (hours // 24 + 3) % 7 + 1  # 1970 began on a Thursday
    return np.where(np.isnan(days), np.nan, values)


def _convert_to_days(timestamps: np.ndarray) -> np.ndarray:
    return (timestamps.astype("M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def _parse_cells(table: Table, index: int, text: TextColumn, day_first: bool | None, century_start: int) -> np.ndarray:
    """Apply `parse_datetime` to each distinct cell. The result has shape (2, n_cells)."""
    if not _NOT_ISO.search("\n".join(text.cells)):
        with suppress(ValueError):  # ten times as fast as the loop below
            return np.stack([_convert_to_days(np.array(text.cells, "M8[us]")), np.zeros(len(text.cells))])
    labels = ["" if label.casefold() in MISSING_NUMBER_MARKERS else label for label in text.labels]
    if day_first is None:
        orders = find_day_orders(labels) or {True}
        if len(orders) > 1:
            row_mask = np.array([find_day_orders([label]) is not None for label in labels])[text.codes]
            raise DataError(
                f"{table.describe_cell(index, row_mask)} may have the day or the month first. "
                "Write it as year-month-day, or set data.day_first."
            )
        day_first = orders.pop()
    parsed = (
        np.array([parse_datetime(label, day_first, century_start=century_start) for label in labels]).reshape(-1, 2).T
    )
    if (invalid_mask := np.isnan(parsed[0]) & np.array(list(map(bool, labels)), bool)).any():
        row_mask = invalid_mask[text.codes]
        is_swapped = is_date(labels[text.codes[row_mask.argmax()]])
        hint = f" with the {'day' if day_first else 'month'} first. Correct it, or set data.day_first."
        raise DataError(
            f"{table.describe_cell(index, row_mask)} is not a date{hint if is_swapped else '. Correct the cell.'}"
        )
    return parsed
