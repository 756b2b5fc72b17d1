"""Parsing times in ISO 8601 and in the learning platforms' formats. Other formats are refused."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from functools import cache
from itertools import product
from typing import Any, Literal
from zoneinfo import ZoneInfo

from babel.dates import get_day_names, get_month_names

from shardgrade.classroom.tables import letters
from shardlab.errors import InputError

Order = Literal["day", "month"] | None  # which comes first in 05/02/2027
LANGUAGES = "en de fr es it pt nl ca gl da sv nb fi pl cs sk hu ro tr el ru uk id"

_WORD = r"[^\W\d]+"
_ZONE = r"(?:o'clock\s*)?(?P<zone>[A-Z]{1,5})?\s*(?P<offset>[+-]\d\d?(?::?\d\d)?)?"
_ISO = re.compile(
    r"(?P<date>\d{4}(?:[-/]\d\d?[-/]\d\d?|\d{4}))"
    r"(?:[T ](?P<hour>\d\d)(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d(?:[.,]\d+)?))?)?\s*"
    rf"(?![AP]M){_ZONE})?"
)
_WITH_CLOCK = re.compile(
    r"(?P<date>.+?),?\s+(?:at\s+)?(?P<hour>\d\d?)(?=:|\s*[apAP]\.?[mM])"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d))?)?\s*(?P<half>[apAP]\.?[mM]\.?)?\s*" + _ZONE
)


def parse(text: str, zone: str, order: Order = None) -> datetime:
    """Return a naive UTC time, as nbgrader stores it. A date alone means the end of that day.

    The text is in the time zone `zone`, unless it names another.
    """
    plain = " ".join(text.split())
    match = _ISO.fullmatch(plain) or _WITH_CLOCK.fullmatch(plain)
    parts = match.groupdict() if match else {"date": plain}
    if not order and re.fullmatch(r"\d\d?[/.-]\d\d?[/.-]\d{4}", parts["date"]):
        raise InputError(
            f"cannot tell the day from the month in {text!r}: write it as 2027-02-05T17:00, or "
            "pass --day-first or --month-first."
        )
    with suppress(ValueError, OverflowError):
        local = datetime.combine(_date(parts["date"], order), _clock(parts), _zone(parts, zone))
        return local.astimezone(UTC).replace(tzinfo=None)
    raise InputError(f"cannot read the time {text!r}: write it as 2027-02-05T17:00.")


def _date(text: str, order: Order) -> date:
    without_separators = re.fullmatch(r"(\d{4})(\d\d)(\d\d)", text)
    if match := without_separators or re.fullmatch(r"(\d{4})[-/](\d\d?)[-/](\d\d?)", text):
        return date(*map(int, match.groups()))
    if match := re.fullmatch(r"(\d\d?)[/.-](\d\d?)[/.-](\d{4})", text):
        first, second, year = map(int, match.groups())
        return date(year, second, first) if order == "day" else date(year, first, second)
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text)
    day, year = sorted(map(int, re.findall(r"\d+", text)))  # two numbers, and no more
    if year < 1000:
        raise ValueError(text)
    return date(year, _month(re.findall(_WORD, text)), day)


@cache
def _names(language: str) -> tuple[dict[str, int], set[str]]:
    """Return a language's month numbers by name, and the other words that a date may contain."""
    forms: list[Any] = list(product(("wide", "abbreviated"), ("format", "stand-alone"), [language]))
    months = {letters(name): n for form in forms for n, name in get_month_names(*form).items()}
    days = " ".join(name for form in forms for name in get_day_names(*form).values())
    return months, {*map(letters, re.findall(_WORD, days)), "de", "del", "d", "den", "of"}


def _month(words: list[str]) -> int:
    """Find the month, in the first language in which the other words are weekdays or particles."""
    for language in LANGUAGES.split():
        months, others = _names(language)
        named = [word for word in map(letters, words) if word not in others]
        if len(named) == 1 and named[0] in months:
            return months[named[0]]
    raise ValueError(words)


def _clock(parts: dict[str, str]) -> time:
    if not parts.get("hour"):
        return time(23, 59, 59)
    hour, half = int(parts["hour"]), (parts.get("half") or " ")[0].lower()
    if half in "ap":
        if not 1 <= hour <= 12:
            raise ValueError(hour)
        hour = hour % 12 + 12 * (half == "p")
    whole, _, fraction = (parts["second"] or "0").replace(",", ".").partition(".")
    return time(hour, int(parts["minute"] or 0), int(whole), int(fraction[:6].ljust(6, "0")))


def _zone(parts: dict[str, str], own: str) -> tzinfo:
    """Return the time zone. An abbreviation such as CST is ambiguous, unless it is our own."""
    name, offset = parts.get("zone"), parts.get("offset")
    if name in ("Z", "UTC", "GMT") or (offset and not name):
        digits = (offset or "+0")[1:].replace(":", "")
        hours, minutes = divmod(int(digits), 100) if len(digits) > 2 else (int(digits), 0)
        sign = -1 if (offset or "+").startswith("-") else 1
        return timezone(sign * timedelta(hours=hours, minutes=minutes))
    zone, year = ZoneInfo(own), datetime.now().year
    if offset or name not in {None, *(zone.tzname(datetime(year, m, 1)) for m in (1, 7))}:
        raise ValueError(name)
    return zone


def now() -> datetime:
    """Return the current time as naive UTC, as nbgrader stores times."""
    return datetime.now(UTC).replace(tzinfo=None)


def from_epoch(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
