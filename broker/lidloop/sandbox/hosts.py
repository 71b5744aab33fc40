"""Classifies host names, addresses and ports for the network proxy."""

import ipaddress
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
NAT64_NETWORK = ipaddress.ip_network("64:ff9b::/96")
TCP_STATE_LISTEN = "0A"  # as /proc/net/tcp prints it


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        embedded_ipv4 = (
            ipaddress.IPv4Address(ip.packed[-4:]) if ip in NAT64_NETWORK else ip.ipv4_mapped or ip.sixtofour
        )
        if embedded_ipv4:
            return is_public(str(embedded_ipv4))
        if ip.is_site_local:
            return False
    return ip.is_global and not ip.is_multicast and not ip.is_reserved


def format_endpoint(host: str, port: int) -> str:
    """Return the canonical "host:port", so that a grant and a request compare equal."""
    if host in LOOPBACK_HOSTS:
        return f"localhost:{port}"
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def get_url_endpoint(url: str) -> str:
    """Return the endpoint of an HTTP or HTTPS `url`. Raise `ValueError` if its port is invalid."""
    parts = urlsplit(url)
    return format_endpoint(parts.hostname or "", parts.port or (80 if parts.scheme == "http" else 443))


def is_listed(entries: list[str], host: str, port: int) -> bool:
    """Return whether one of `entries`, from `permissions.network`, matches. A loopback entry needs a port."""
    for entry in entries:
        url = urlsplit(f"//{entry}")
        entry_host = (url.hostname or "").rstrip(".")
        if url.port is None and entry_host in LOOPBACK_HOSTS:
            continue
        if format_endpoint(entry_host, url.port or port) == format_endpoint(host, port):
            return True
        if entry_host.startswith("*.") and host.endswith(entry_host[1:]) and url.port in (None, port):
            return True
    return False


def get_local_ports(entries: list[str]) -> list[int]:
    urls = [urlsplit(f"//{entry}") for entry in entries]
    return sorted({url.port for url in urls if url.hostname in LOOPBACK_HOSTS and url.port})


def find_refused_ports(output: str) -> list[int]:
    """Return the ports that a command's `output` reports as refused and on which the host is listening."""
    if not re.search("[Cc]onnection refused|ECONNREFUSED|Failed to connect", output):
        return []
    reported = re.findall(r"(?:\bport[ =]|(?:localhost|127\.0\.0\.1|::1\]?)(?:[:/]|', ))(\d{2,5})\b", output)
    rows = []
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):
            rows += [row.split() for row in Path("/proc/net", table).read_text().splitlines()]
    listening_ports = {int(row[1][-4:], 16) for row in rows if row[3] == TCP_STATE_LISTEN}
    return sorted(listening_ports & set(map(int, reported)))
