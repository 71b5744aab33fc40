"""The certificate authority with which the mirror answers HTTPS. Only sandboxes trust it."""

import ipaddress
import ssl
import tempfile
import warnings
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12
from cryptography.x509.oid import ExtendedKeyUsageOID

AUTHORITY_NAME = x509.Name.from_rfc4514_string("CN=Lidloop package mirror")
SERVER_NAME = x509.Name.from_rfc4514_string("CN=Lidloop package mirror endpoint")
VALIDITY = timedelta(days=800)  # macOS rejects a server certificate that is valid for over 825 days


class CertificateAuthority:
    """Signs server certificates. Its key exists only in the broker's memory."""

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._server_contexts: dict[str, ssl.SSLContext] = {}
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self.certificate_pem = self._sign_certificate(
            AUTHORITY_NAME, self._key, [(x509.BasicConstraints(True, 0), True), (usage, True)]
        )

    def get_server_context(self, host: str) -> ssl.SSLContext:
        if host not in self._server_contexts:
            name: x509.GeneralName = x509.DNSName(host)
            with suppress(ValueError):
                name = x509.IPAddress(ipaddress.ip_address(host))
            key = ec.generate_private_key(ec.SECP256R1())
            usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
            certificate = self._sign_certificate(
                SERVER_NAME, key, [(x509.SubjectAlternativeName([name]), False), (usage, False)]
            )
            key_pem = key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` loads a key only from a file
                file.write(certificate + key_pem)
                context.load_cert_chain(file.name)
            self._server_contexts[host] = context
        return self._server_contexts[host]

    def _sign_certificate(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        extensions: list[tuple[x509.ExtensionType, bool]],
    ) -> bytes:
        start = datetime.now(UTC) - timedelta(days=1)
        builder = x509.CertificateBuilder(
            AUTHORITY_NAME, subject, key.public_key(), x509.random_serial_number(), start, start + VALIDITY
        )
        for extension, is_critical in (
            *extensions,
            (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False),
        ):
            builder = builder.add_extension(extension, is_critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def write_java_trust_store(bundle: bytes, file: Path) -> None:
    """Write the PEM certificates of `bundle` to `file`, as PKCS #12 without a password."""
    certificates: list[pkcs12.PKCS12Certificate] = []
    with warnings.catch_warnings(action="ignore"):  # some public roots have a deprecated serial number
        for block in bundle.split(b"-----END CERTIFICATE-----"):
            with suppress(ValueError):
                certificate = x509.load_pem_x509_certificate(block + b"-----END CERTIFICATE-----")
                certificates.append(pkcs12.PKCS12Certificate(certificate, b"%d" % len(certificates)))
    file.write_bytes(pkcs12.serialize_java_truststore(certificates, serialization.NoEncryption()))
