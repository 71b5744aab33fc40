"""Parsing and formatting of durations, token counts and dollar amounts."""

import re

lazy from lidloop.contract.errors import InvalidValueError

MAX_SECONDS = 365 * 86400
MAX_TOKENS = 10**12
MAX_COST = 10**6
MAX_AMOUNT_LENGTH = 99

_NUMBER = r"(?:\d{1,3}(?:[, ]\d{3})+|\d+(?:_\d+)*)(?:\.\d+)?(?:e[+-]?\d+)?|\.\d+"
_SECONDS_BY_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_MULTIPLIERS = {"k": 10**3, "thousand": 10**3, "m": 10**6, "million": 10**6, "b": 10**9, "billion": 10**9}


def parse_duration(value: object) -> float:
    """Parse "90 min", "1h30m" or "1.5 hours" into seconds. A number without a unit is rejected."""
    remedy = 'Write it like "90m" or "1h30m".'
    text = _normalize_amount(value, remedy)
    if re.fullmatch(_NUMBER, text):
        raise InvalidValueError(f"{text} has no unit.", f'Write "{text}s", "{text}m" or "{text}h".')
    term_pattern = rf"({_NUMBER}) ?([a-z]+)\.?"
    terms = re.findall(term_pattern, text)
    units = [_SECONDS_BY_UNIT.get(unit, 0) for _, unit in terms]
    unparsed_text = re.sub(term_pattern, "", text).replace("and", "").strip(", ")
    if unparsed_text or not terms or 0 in units or len(set(units)) < len(units):
        raise InvalidValueError(f'"{value}" is not a duration.', remedy)
    if re.search(r"\d,\d", text):
        raise InvalidValueError(f'The comma in "{value}" is ambiguous.', remedy)
    seconds = sum(_parse_number(number) * unit for (number, _), unit in zip(terms, units, strict=True))
    return _check_range(seconds, value, MAX_SECONDS, "365d")


def parse_tokens(value: object) -> int:
    """Parse 2_000_000, "2,000,000", "500K" or "1.5M" into a token count."""
    remedy = 'Write it like "500k" or "5M".'
    pattern = rf"({_NUMBER}) ?({'|'.join(_MULTIPLIERS)})?(?: ?tokens?)?"
    match = re.fullmatch(pattern, _normalize_amount(value, remedy))
    if not match:
        raise InvalidValueError(f'"{value}" is not a number of tokens.', remedy)
    number, suffix = match.groups()
    amount = _parse_number(number) * _MULTIPLIERS.get(suffix, 1)
    token_count = round(_check_range(amount, value, MAX_TOKENS, "1000B"), 3)
    # In many locales 500.000 means half a million, and the TOML parser has already turned it into 500.0.
    if token_count % 1 or token_count < 1 or ("." in number and not suffix and token_count < 1000):
        raise InvalidValueError(f'"{value}" is not an unambiguous whole number of tokens.', remedy)
    return int(token_count)


def parse_cost(value: object) -> float:
    """Parse 5, "$5" or "5 USD" into dollars."""
    remedy = 'Write it like "$5" or "$0.50".'
    pattern = rf"(?:(?:us ?)?\$|usd)? ?({_NUMBER}) ?(?:\$|usd|(?:us )?dollars?)?"
    match = re.fullmatch(pattern, _normalize_amount(value, remedy))
    if not match:
        raise InvalidValueError(f'"{value}" is not an amount of US dollars.', remedy)
    return _check_range(_parse_number(match[1]), value, MAX_COST, "$1,000,000")


def format_duration(seconds: float) -> str:
    minutes, remaining_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    terms = ((hours, "h"), (minutes, "m")) if hours else ((minutes, "m"), (remaining_seconds, "s"))
    return " ".join(f"{count}{unit}" for count, unit in terms if count) or "0s"


def format_tokens(count: float) -> str:
    if count >= 999_950:
        return f"{round(count / 10**6, 2):.10g}M"
    return f"{round(count / 1000, 1):g}k" if count >= 1000 else f"{count:.0f}"


def format_cost(dollars: float) -> str:
    if 0 < dollars < 0.01:
        return f"${max(dollars, 0.0001):.4f}".rstrip("0")
    return f"${dollars:,.2f}".removesuffix(".00")


def _normalize_amount(value: object, remedy: str) -> str:
    """Return `value` as lowercase text with single spaces. Reject forms that no kind of amount accepts."""
    text = " ".join(str(value).lower().split())
    is_scalar = isinstance(value, str | int | float) and not isinstance(value, bool)
    if not is_scalar or not 0 < len(text) <= MAX_AMOUNT_LENGTH:
        raise InvalidValueError(f'"{text[:MAX_AMOUNT_LENGTH]}" is not an amount.', remedy)
    if re.match(r"\$?[-\u2212]|0+$", text):
        raise InvalidValueError(
            f'The amount must be more than zero, not "{value}". It cannot be unlimited.', remedy
        )
    if re.search(r"\d,(?!\d{3}(?!\d))\d|(?<![\d,])0,\d", text):
        raise InvalidValueError(f'"{value}" has a decimal comma.', 'Use a decimal point, as in "1.5".')
    return text.removeprefix("+")


def _parse_number(text: str) -> float:
    return float(re.sub("[, _]", "", text))


def _check_range(amount: float, value: object, maximum: float, maximum_text: str) -> float:
    """Return `amount`, which was parsed from `value`, if it is positive and at most `maximum`."""
    if not 0 < amount <= maximum:
        raise InvalidValueError(
            f'"{value}" is out of range.', f"Use an amount of more than zero and at most {maximum_text}."
        )
    return amount
