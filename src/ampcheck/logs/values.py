"""Parses numbers as loggers and spreadsheets write them."""

import math
import re
import unicodedata

# What Paddle prints before the value of a tensor, which follows on the next line.
TENSOR_HEAD = re.compile(
    r"tensor\(shape=\[1?\],.{0,200}?stop_gradient=\w+,(?:.{0,999}?densetensor=)?\s*", re.IGNORECASE
)
# What follows the name of a counter: its value, and the total of "10/30" if there is one.
COUNT = (
    r"""["']?[\s:=#\[("']{0,40}"""
    r"(\d{1,3}(?:[,.]\d{3}){1,5}|\d(?:\.\d+)?e\+?\d+|\d+(?:\.0+)?)(?!\d|\.\d)"
    r"(?:\]? {0,9}(?:/|\(?of|out of) {0,9}\[?(\d{1,18})(?![.,]?\d))?"
)
_NO_VALUE = {"", "-", "--", "—", "na", "n/a", "#n/a", "<na>", "null", "none", "no log"}
_WRAPPED = re.compile(r"(?:tensor|array|(?:np\.)?float\d*)?[(\[]+([^()\[\]]+)[)\]]+")
_WINDOWS_NAN = re.compile(r"[-+]?(?:nan\(\w+\)|1\.#(?:qnan|snan|ind)\d*)")
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([.,' ])\d{3}(?:\2\d{3})*)(?!\2)([.,]\d+)?")
_STEP_LIMIT = 1 << 62


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _NO_VALUE)


def parse_number(value: object) -> tuple[float, str] | None:
    """Return the number, and its comma or point if that could mark either decimals or thousands.

    A lone comma or point is read as a decimal mark.
    """
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, float):
        return value, ""
    text = str(value)
    if "_" not in text:  # Python alone allows 1_000
        try:
            return float(text), "." if "." in text else ""
        except ValueError:
            return _parse_unusual(text)
    return None


def parse_step(value: object, decimal_mark: str) -> int | None:
    """Parse a whole number. The losses' decimal mark says whether 1.000 is one or a thousand."""
    if isinstance(value, str) and not value.isdigit():
        grouped = _GROUPED.fullmatch(_plain(value))
        if grouped and not grouped[3] and grouped[2] != decimal_mark:
            value = grouped[1].replace(grouped[2], "")
    number = parse_number(value)
    if number and number[0].is_integer() and abs(number[0]) < _STEP_LIMIT:
        return int(number[0])
    return None


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip().lower()


def _parse_unusual(text: str) -> tuple[float, str] | None:
    text = TENSOR_HEAD.sub("tensor(", _plain(text))
    text = text.strip("'\"").replace("∞", "inf").replace("1.#inf", "inf")
    if _WINDOWS_NAN.fullmatch(text):
        return math.nan, ""
    if not text.startswith("(") and (wrapped := _WRAPPED.fullmatch(text)):
        text = wrapped[1]
    mark = "," if "," in text else "." if "." in text else ""
    grouped = _GROUPED.fullmatch(text)
    if grouped and (grouped[3] or grouped[2] != mark or text.count(mark) > 1):
        text, mark = grouped[1].replace(grouped[2], "") + (grouped[3] or ""), ""
    try:
        return float(text.replace(",", ".")), mark
    except ValueError:
        return None
