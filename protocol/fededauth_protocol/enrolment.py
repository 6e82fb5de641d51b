"""A party's side of enrolment: the request that it sends, and the grant that it gets back.

Neither file holds a secret, so both can go by e-mail.
"""

from contextlib import suppress
from pathlib import Path

import msgspec
from cryptography import x509

from fededauth_protocol import certificates
from fededauth_protocol.certificates import CA_FILE, TLS_FILE
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import read_json, write_atomically, write_json
from fededauth_protocol.identity import KEYS_FILE, NEXT_KEYS_FILE, Identity, Keys, private_pem
from fededauth_protocol.lists import Bulletin
from fededauth_protocol.names import ROLES
from fededauth_protocol.party import Party
from fededauth_protocol.signed import Document, Signed, sign
from fededauth_protocol.trust import TRUST_FILE, Trust, hand_over

_PENDING_FILE = "request.pem"


class Claim(Document, frozen=True, tag="claim/1"):
    identity: Identity
    tls_request: str
    handover: Signed | None


class Request(msgspec.Struct, frozen=True, tag="request/1", tag_field="file"):
    identity: Identity
    claim: Signed

    def verify(self) -> Claim:
        """It proves that the sender holds the keys. Only a fingerprint says who that is."""
        claim = self.claim.verify(self.identity, Claim)
        if claim.identity != self.identity:
            raise PeerError("signed for another name or key")
        certificates.requested_key(claim.tls_request)
        return claim


class Admission(Document, frozen=True, tag="admission/1"):
    identity: Identity
    trust: Trust
    certificate: str
    broker: str
    broker_ca: str | None
    """None if the system's authorities vouch for the broker."""
    roster: Bulletin | None
    """Sites are not told who else belongs."""


class Grant(msgspec.Struct, frozen=True, tag="grant/1", tag_field="file"):
    operator: Identity
    admission: Signed

    def verify(self) -> Admission:
        admission = self.admission.verify(self.operator, Admission)
        if admission.trust.operator != self.operator:
            raise PeerError("not signed by the operator that it names")
        admission.trust.check_past()
        return admission


def require_own_folder(folder: Path) -> None:
    """A state folder is closed to others, pruned and backed up, so it cannot be shared."""
    if folder.exists() and not (folder / KEYS_FILE).exists():
        if any(folder.glob("[!.]*")):
            raise InputError(f"{folder} holds other files. Name a new state folder with --state.")
        folder.chmod(0o700)


def make_request(folder: Path, name: str, *, rotate: bool = False) -> Request:
    """The keys in use stay so until the grant is installed. Asking again changes nothing."""
    if rotate and not (folder / TRUST_FILE).exists():
        raise InputError(f"{folder} is not enrolled, so it has no keys to rotate.")
    require_own_folder(folder)
    keys, handover = Keys.create(folder, name), None
    if rotate or (folder / NEXT_KEYS_FILE).exists():
        old, keys = keys, Keys.create(folder, name, NEXT_KEYS_FILE)
        handover = hand_over(old, keys)
    if not (folder / _PENDING_FILE).exists():
        write_atomically(folder / _PENDING_FILE, private_pem(certificates.new_key()), private=True)
    tls_request = certificates.signing_request(name, certificates.read_key(folder / _PENDING_FILE))
    claim = Claim(identity=keys.identity, tls_request=tls_request, handover=handover)
    return Request(keys.identity, sign(keys, claim))


def install(folder: Path, admission: Admission) -> Party:
    """Everything is checked before anything is written. If it is cut short, run it again."""
    name, trust = admission.identity.name, _trust_after(folder, admission.trust)
    keys = [Keys.load(folder)]
    keys += [Keys.load(folder, NEXT_KEYS_FILE)] if (folder / NEXT_KEYS_FILE).exists() else []
    if admission.identity not in [one.identity for one in keys]:
        raise InputError(f"This grant is for other keys than those in {folder}: it is {name}'s.")
    if name in ROLES and trust.roles.get(name) != admission.identity:
        raise InputError(f"This grant names someone else as the {name}. Do not trust its sender.")
    certificate, key, key_file = _certificate_and_key(folder, admission.certificate)
    if admission.broker_ca:
        write_atomically(folder / CA_FILE, admission.broker_ca.encode())
    certificates.write_pair(folder / TLS_FILE, key, certificate)
    write_json(folder / TRUST_FILE, trust)
    Keys.promote(folder, admission.identity)
    if key_file == _PENDING_FILE:
        (folder / _PENDING_FILE).unlink()
    party = Party(folder)
    if admission.roster:
        with suppress(PeerError):  # A newer one has come over the broker.
            party.take(admission.roster)
    return party


def _trust_after(folder: Path, granted: Trust) -> Trust:
    """Once pinned, the roles' keys change only by amendments that their old keys have signed."""
    if not (folder / TRUST_FILE).exists():
        return granted
    pinned = read_json(folder / TRUST_FILE, Trust)
    with suppress(PeerError):
        if pinned.following(granted.amendments) == granted:
            return granted
        if granted.following(pinned.amendments) == pinned and granted.operator == pinned.operator:
            return pinned
    raise InputError(
        f"This grant does not follow from the keys that {folder} has pinned for "
        f"{pinned.federation}. Ask the operator for a current one. To join another federation, "
        "make a new request with another --state."
    )


def _certificate_and_key(folder: Path, text: str) -> tuple[x509.Certificate, certificates.Key, str]:
    try:
        certificate = x509.load_pem_x509_certificate(text.encode())
    except ValueError:
        raise InputError("This grant holds no usable certificate.") from None
    for file in (_PENDING_FILE, TLS_FILE):
        if (folder / file).exists():
            key = certificates.read_key(folder / file)
            if key.public_key() == certificate.public_key():
                return certificate, key, file
    raise InputError(f"This grant answers an earlier request from {folder}. Install the latest.")
