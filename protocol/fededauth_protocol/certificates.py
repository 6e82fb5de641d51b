"""X.509 for mutual TLS. It guards the broker; messages are signed and sealed apart from it."""

import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import write_atomically
from fededauth_protocol.identity import private_pem

TLS_FILE = "tls.pem"
"""A party's TLS key and certificate, in one file so that both are replaced at once."""
CA_FILE = "ca.pem"
_AUTHORITY_DAYS = 20 * 365
_SKEW = timedelta(days=2)

Key = ec.EllipticCurvePrivateKey


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def read_key(path: Path) -> Key:
    try:
        key = load_pem_private_key(path.read_bytes(), None)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read the key in {path}: {error}") from error
    if not isinstance(key, Key):
        raise InputError(f"The key in {path} is not an elliptic-curve key.")
    return key


def read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the certificate in {path}: {error}") from error


def read_certificates(path: Path) -> str:
    """As PEM, with no key that the file may hold beside them."""
    read_certificate(path)
    return "".join(map(pem, x509.load_pem_x509_certificates(path.read_bytes())))


def write_pair(path: Path, key: Key, certificate: x509.Certificate) -> None:
    write_atomically(path, private_pem(key) + pem(certificate).encode(), private=True)


def pem(
    item: x509.Certificate | x509.CertificateSigningRequest | x509.CertificateRevocationList,
) -> str:
    return item.public_bytes(Encoding.PEM).decode()


def signing_request(name: str, key: Key) -> str:
    builder = x509.CertificateSigningRequestBuilder().subject_name(_name(name))
    return pem(builder.sign(key, hashes.SHA256()))


def requested_key(request: str) -> ec.EllipticCurvePublicKey:
    """Nothing else is taken from a request: the operator decides the name and the uses."""
    try:
        parsed = x509.load_pem_x509_csr(request.encode())
        key, signed = parsed.public_key(), parsed.is_signature_valid
    except ValueError, UnsupportedAlgorithm, x509.InvalidVersion:
        raise PeerError("without a usable TLS key") from None
    if not (signed and isinstance(key, ec.EllipticCurvePublicKey) and key.key_size == 256):
        raise PeerError("without a usable TLS key")
    return key


@dataclass(frozen=True)
class Authority:
    """The extensions are those that OpenSSL's strict mode, Python's default, asks for."""

    key: Key
    certificate: x509.Certificate

    @classmethod
    def generate(cls, federation: str) -> Self:
        key, name = new_key(), _name(f"{federation[:54]} authority")
        builder = _builder(name, name, key.public_key(), key, _AUTHORITY_DAYS, authority=True)
        return cls(key, builder.sign(key, hashes.SHA256()))

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(read_key(path), read_certificate(path))

    def issue(
        self, name: str, key: ec.EllipticCurvePublicKey, days: float, host: str | None = None
    ) -> x509.Certificate:
        """For a server if `host` is given, and otherwise for a client. None serves as both."""
        use = ExtendedKeyUsageOID.SERVER_AUTH if host else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = _builder(_name(name), self.certificate.subject, key, self.key, days)
        builder = builder.add_extension(x509.ExtendedKeyUsage([use]), critical=False)
        if host:
            builder = builder.add_extension(x509.SubjectAlternativeName([_host(host)]), False)
        return builder.sign(self.key, hashes.SHA256())

    def revocation_list(self, serials: Collection[int]) -> str:
        """It lasts as long as the authority: an expired one would lock every party out."""
        start, end = self.certificate.not_valid_before_utc, self.certificate.not_valid_after_utc
        revoked = [x509.RevokedCertificateBuilder(one, start).build() for one in sorted(serials)]
        builder = x509.CertificateRevocationListBuilder(
            self.certificate.subject, start, end, revoked_certificates=revoked
        )
        return pem(builder.sign(self.key, hashes.SHA256()))


def revoked_serials(crl: str) -> set[int]:
    return {one.serial_number for one in x509.load_pem_x509_crl(crl.encode())}


def is_list_of(crl: str, authority: x509.Certificate) -> bool:
    key = authority.public_key()
    assert isinstance(key, ec.EllipticCurvePublicKey)
    return x509.load_pem_x509_crl(crl.encode()).is_signature_valid(key)


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePublicKey,
    signer: Key,
    days: float,
    *,
    authority: bool = False,
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=not authority,
        key_cert_sign=authority,
        crl_sign=authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    start, end = now - _SKEW, now + timedelta(days=days)
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number(), start, end)
        .add_extension(x509.BasicConstraints(authority, 0 if authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
