"""The operator's side: found a federation, admit and revoke, and sign the roster."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cryptography import x509
from msgspec.structs import replace

from fededauth_protocol import certificates
from fededauth_protocol.certificates import CA_FILE, TLS_FILE, Authority
from fededauth_protocol.enrolment import Admission, Grant, Request
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import read_json, write_atomically, write_json
from fededauth_protocol.identity import NEXT_KEYS_FILE, Identity, Keys
from fededauth_protocol.lists import ROSTER_FILE, Bulletin, Member, Revocation, Roster
from fededauth_protocol.names import BROKER, OPERATOR, RESERVED, ROLES, check_line, check_name
from fededauth_protocol.party import Party
from fededauth_protocol.signed import Signed, sign
from fededauth_protocol.state import lock_folder, next_serial
from fededauth_protocol.subject import Subject
from fededauth_protocol.trust import (
    TRUST_FILE,
    Amendment,
    Trust,
    hand_over,
    require_distinct_keys,
    successor_of,
)

AUTHORITY_FILE = "authority.pem"
ROSTER_DAYS = 30.0
CERTIFICATE_DAYS = 397.0
_OWN_CERTIFICATE_DAYS = 3650


def found(
    folder: Path,
    name: str,
    authenticators: Sequence[Identity],
    coordinator: Identity,
    subject: Subject,
) -> Trust:
    trust = Trust(
        federation=check_name(name),
        image_size=subject.image_size,
        classes=subject.classes,
        operator=Keys.create(folder, OPERATOR).identity,
        authenticators=tuple(authenticators),
        coordinator=coordinator,
    )
    if (folder / TRUST_FILE).exists():
        if read_json(folder / TRUST_FILE, Trust) != trust:
            raise InputError(f"{folder} already holds another federation.")
        return trust
    _write_authority(folder, Authority.generate(name))
    write_json(folder / TRUST_FILE, trust)
    return trust


@contextmanager
def open_register(folder: Path, roster_days: float = ROSTER_DAYS) -> Iterator[Register]:
    """On leaving without an error, all changes take effect at once, in a newly signed roster."""
    party = Party(folder, OPERATOR)
    with lock_folder(folder):
        party.refresh()
        register = Register(party)
        yield register
        register.save(roster_days)


class Register:
    def __init__(self, party: Party) -> None:
        self.party, self.trust, self._keys = party, party.trust, party.keys
        self._authority = Authority.load(party.folder / AUTHORITY_FILE)
        roster = party.held(Roster)
        if roster is None and (party.folder / ROSTER_FILE).exists():
            raise InputError(f"{party.folder / ROSTER_FILE} is not the operator's. Restore it.")
        self._serial = roster.serial if roster else 0
        self.members = {one.identity.name: one for one in roster.members} if roster else {}
        self._revoked = dict(roster.revoked) if roster else {}
        self._void = certificates.revoked_serials(roster.crl) if roster else set()
        self._issued: dict[str, tuple[Request, x509.Certificate]] = {}

    def admit(
        self, identity: Identity, handover: Signed | None = None, *, lost_keys: bool = False
    ) -> None:
        name = identity.name
        if name == OPERATOR:
            raise InputError("Nobody else can be named operator.")
        if name in ROLES and name not in self.trust.roles:
            raise InputError(f"There is no {name}: the authenticators are fixed at the founding.")
        if name in self._revoked:
            raise InputError(f"{name} is revoked. It can only come back under another name.")
        member = self.members.get(name)
        old = self.trust.roles.get(name) or (member.identity if member else identity)
        if old != identity:
            if not _is_handed_over(handover, old, identity) and (name in ROLES or not lost_keys):
                remedy = (
                    "Only its old keys can hand the role on: restore them from a backup."
                    if name in ROLES
                    else "If it has lost them, check the new fingerprint and add --lost-keys."
                )
                raise InputError(f"{name} is already enrolled, with other keys. {remedy}")
            if name in ROLES:
                self._amend(role=name, handover=handover)
            self._void_certificates(name)
        self.members[name] = replace(self.members.get(name, Member(identity)), identity=identity)

    def approve(
        self, request: Request, days: float, broker_host: str, *, lost_keys: bool = False
    ) -> None:
        claim, name = request.verify(), request.identity.name
        self.admit(claim.identity, claim.handover, lost_keys=lost_keys)
        key = certificates.requested_key(claim.tls_request)
        issued = self._authority.issue(name, key, days, broker_host if name == BROKER else None)
        self.members[name] = Member(
            claim.identity,
            (*self.members[name].certificates, str(issued.serial_number)),
            issued.not_valid_after_utc.timestamp(),
        )
        self._issued[name] = request, issued

    def revoke(self, site: str, reason: str, *, roll_back: bool) -> None:
        if site in RESERVED or site not in self.members:
            raise InputError(f"No site is named {site!r}.")
        earlier = self._revoked.get(site, Revocation(check_line(reason, "reason"), time.time()))
        if roll_back and not earlier.roll_back:
            self._amend()
        self._revoked[site] = replace(earlier, roll_back=earlier.roll_back or roll_back)
        self._void_certificates(site)

    def rotate(self) -> None:
        """The operator's own keys. Parties follow by themselves."""
        successor = Keys.create(self.party.folder, OPERATOR, NEXT_KEYS_FILE)
        self._amend(role=OPERATOR, handover=hand_over(self._keys, successor))
        self._keys = successor

    def replace_authority(self, days: float, broker_host: str) -> None:
        """Every member gets a new grant, for the TLS key in its last request."""
        self._authority, self._void = Authority.generate(self.trust.federation), set()
        for name in self.members.keys() - self._revoked.keys():
            self.members[name] = replace(self.members[name], certificates=())
            self.approve(read_json(self._request_file(name), Request), days, broker_host)

    def save(self, days: float) -> None:
        folder, now = self.party.folder, time.time()
        sites = [one.identity for name, one in self.members.items() if name not in ROLES]
        require_distinct_keys([*self.trust.roles.values(), *self.trust.former, *sites])
        roster = Roster(
            federation=self.trust.federation,
            serial=next_serial(folder, self._serial),
            issued=now,
            expires=now + days * 86400,
            members=tuple(self.members.values()),
            revoked=self._revoked,
            crl=self._crl(),
        )
        for name, (request, _) in self._issued.items():
            write_json(self._request_file(name), request)
        if self._authority.certificate != Authority.load(folder / AUTHORITY_FILE).certificate:
            _write_authority(folder, self._authority)
        self.party.take(Bulletin(OPERATOR, self.trust.amendments, sign(self._keys, roster)))

    def grants(self, broker: str, broker_ca: str | None) -> Iterator[tuple[Identity, Grant]]:
        """For those approved. Take them once the register is closed."""
        for name, (request, certificate) in self._issued.items():
            admission = Admission(
                identity=request.identity,
                trust=self.trust,
                certificate=certificates.pem(certificate),
                broker=broker,
                broker_ca=broker_ca,
                roster=self.party.bulletin() if name in RESERVED else None,
            )
            yield request.identity, Grant(self._keys.identity, sign(self._keys, admission))

    def _crl(self) -> str:
        """The same text while it says the same, because a broker restarts for a new one."""
        old, authority = self.party.held(Roster), self._authority
        if (
            old
            and certificates.is_list_of(old.crl, authority.certificate)
            and certificates.revoked_serials(old.crl) == self._void
        ):
            return old.crl
        return authority.revocation_list(self._void)

    def _amend(self, **change: Any) -> None:
        trust = self.trust
        amendment = Amendment(federation=trust.federation, epoch=trust.epoch + 1, **change)
        self.trust = trust.amended(sign(self._keys, amendment))

    def _void_certificates(self, name: str) -> None:
        if member := self.members.get(name):
            self._void |= set(map(int, member.certificates))
            self.members[name] = Member(member.identity)

    def _request_file(self, name: str) -> Path:
        return self.party.folder / "requests" / f"{name}.request.json"


def _is_handed_over(handover: Signed | None, old: Identity, new: Identity) -> bool:
    try:
        return handover is not None and successor_of(old, handover) == new
    except PeerError:
        return False


def _write_authority(folder: Path, authority: Authority) -> None:
    key = certificates.new_key()
    own = authority.issue(OPERATOR, key.public_key(), _OWN_CERTIFICATE_DAYS)
    certificates.write_pair(folder / AUTHORITY_FILE, authority.key, authority.certificate)
    certificates.write_pair(folder / TLS_FILE, key, own)
    write_atomically(folder / CA_FILE, certificates.pem(authority.certificate).encode())
