import pytest

from lidloop.contract.amounts import (
    format_cost,
    format_duration,
    format_tokens,
    parse_cost,
    parse_duration,
    parse_tokens,
)
from lidloop.errors import ErrorCode
from tests.support.errors import raises_error


@pytest.mark.parametrize(
    ("parse", "amount", "spellings"),
    [
        (
            parse_duration,
            5400,
            ["90 min", "1h30m", "1.5H", " 1 hour, 30 minutes ", "1 h and 30 min.", "90\u00a0M"],
        ),
        (
            parse_tokens,
            2_000_000,
            [2_000_000, 2e6, "2_000_000", "2,000,000", "2 000 000", "2000K", "2m tokens"],
        ),
        (parse_tokens, 1_100_000, ["1.1M", "1.1 million"]),
        (parse_cost, 5, [5, 5.0, "5", "$5", "$ 5.00", "5 USD", "usd 5", "5$", "US$5", "5 dollars"]),
        (parse_cost, 1500, ["$1,500"]),
    ],
)
def test_equivalent_spellings_parse_to_the_same_amount(parse, amount, spellings):
    assert [parse(spelling) for spelling in spellings] == [amount] * len(spellings)


@pytest.mark.parametrize("parse", [parse_duration, parse_tokens, parse_cost])
def test_invalid_zero_and_infinite_amounts_are_rejected(parse):
    invalid = [0, -1, 0.0, True, None, [], {}, "", "unlimited", "none", float("nan"), float("inf"), 10**400]
    for value in [*invalid, "nan", "inf", "1e999", "1e999h", "0h", "0k", "$0", "-5m", "$-5", "5x", "2O"]:
        with raises_error(ErrorCode.INVALID_VALUE):
            parse(value)


@pytest.mark.parametrize(
    ("parse", "value", "cause"),
    [
        (parse_duration, 30, 'no unit. Write "30s", "30m" or "30h"'),
        (parse_duration, "1:30", "not a duration"),
        (parse_duration, "1h30", "not a duration"),
        (parse_duration, "1h-30m", "not a duration"),
        (parse_duration, "1,5h", "decimal comma"),
        (parse_duration, "1,500h", "is ambiguous"),
        (parse_tokens, 500.000, "whole number"),
        (parse_tokens, "2.000.000", "not a number of tokens"),
        (parse_cost, "5,50", "decimal comma"),
        (parse_cost, "0,500", "decimal comma"),
        (parse_cost, "€5", "US dollars"),
    ],
)
def test_ambiguous_amount_is_rejected_with_its_cause(parse, value, cause):
    with raises_error(ErrorCode.INVALID_VALUE, cause):
        parse(value)


def test_formatted_amounts_round_trip():
    cases_by_functions = {
        (format_duration, parse_duration): {45: "45s", 90: "1m 30s", 5400: "1h 30m", 7200: "2h"},
        (format_tokens, parse_tokens): {999: "999", 1500: "1.5k", 150_000: "150k", 1_250_000: "1.25M"},
        (format_cost, parse_cost): {0.003: "$0.003", 0.5: "$0.50", 20: "$20", 1500: "$1,500"},
    }
    for (format_amount, parse), cases in cases_by_functions.items():
        assert {amount: format_amount(amount) for amount in cases} == cases
        assert [parse(text) for text in cases.values()] == list(cases)
    assert (format_duration(0), format_tokens(0), format_cost(0), format_tokens(999_999)) == (
        "0s",
        "0",
        "$0",
        "1M",
    )
