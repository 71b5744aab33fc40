"""Parsing of headers, proxies and certificates from environment variables."""

import pytest

from lidloop.errors import ErrorCode
from lidloop.model.connection import ConnectionSettings, parse_network_settings, select_network_variables
from tests.support.errors import raises_error

URL = "https://api.example.test"
PROXY_URL = "http://proxy.test:3128"


def parse_environment(url=URL, **environment):
    return parse_network_settings(url, select_network_variables(environment))


@pytest.mark.parametrize(
    ("url", "environment", "expected_proxy"),
    [
        (URL, {"HTTPS_PROXY": PROXY_URL}, PROXY_URL),
        (URL, {"https_proxy": "proxy.test:3128", "HTTPS_PROXY": "http://other.test"}, PROXY_URL),
        (URL, {"HTTPS_PROXY": PROXY_URL, "ALL_PROXY": "socks5://other.test"}, PROXY_URL),
        (URL, {"ALL_PROXY": PROXY_URL}, PROXY_URL),
        (URL, {"HTTP_PROXY": PROXY_URL}, None),
        (URL, {"HTTPS_PROXY": PROXY_URL, "no_proxy": "localhost, .Example.test"}, None),
        (URL, {"HTTPS_PROXY": PROXY_URL, "NO_PROXY": "ample.test"}, PROXY_URL),
        (URL, {"HTTPS_PROXY": PROXY_URL, "NO_PROXY": "localhost,*"}, None),
        ("http://localhost:8080", {"HTTP_PROXY": PROXY_URL, "NO_PROXY": "localhost:8080"}, None),
        ("http://[::1]:8080", {"HTTP_PROXY": PROXY_URL, "NO_PROXY": "::1"}, None),
    ],
)
def test_proxy_is_selected_by_scheme_and_no_proxy(url, environment, expected_proxy):
    assert parse_environment(url, **environment).proxy_url == expected_proxy


def test_headers_accept_crlf_blank_lines_and_colons_in_values():
    network = parse_environment(ANTHROPIC_CUSTOM_HEADERS="X-One: a:b\r\n\r\n X-Two :c\n")
    assert network.headers == (("X-One", "a:b"), ("X-Two", "c"))


def test_relative_certificate_path_is_resolved_against_the_shells_directory():
    assert parse_environment(SSL_CERT_FILE="ca.pem", PWD="/project").ca_file == "/project/ca.pem"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ANTHROPIC_CUSTOM_HEADERS", "X-Token hunter2"),
        ("ANTHROPIC_CUSTOM_HEADERS", "X-Token: hunter2\rX-Other: 1"),
        ("ANTHROPIC_CUSTOM_HEADERS", "X-Token: hunter2é"),
        ("HTTPS_PROXY", "socks5://user:hunter2@proxy.test"),
        ("HTTPS_PROXY", "http://user:hunter2@proxy.test:port"),
    ],
)
def test_invalid_value_gives_an_error_with_the_variable_and_without_the_secret(name, value):
    with raises_error(ErrorCode.INVALID_VALUE, name) as raised:
        parse_environment(**{name: value})
    assert "hunter2" not in str(raised.value)


def test_repr_of_settings_contains_no_secret():
    network = parse_environment(ANTHROPIC_CUSTOM_HEADERS="X: hunter2", HTTPS_PROXY="user:hunter2@proxy.test")
    assert "hunter2" not in repr(ConnectionSettings(URL, "hunter2", network))
