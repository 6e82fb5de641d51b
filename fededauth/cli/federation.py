"""`federation`: the operator's commands."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fededauth.cli.options import Classes, Config, ImageSize, Json, relative_to
from fededauth.cli.output import print_influence, print_json
from fededauth.settings import subject_from
from fededauth_protocol.errors import FedEDAuthError, InputError, PeerError

if TYPE_CHECKING:
    from fededauth.parties import OperatorConfig
    from fededauth_protocol.enrolment import Request
    from fededauth_protocol.register import Register

federation = typer.Typer(
    help="Found a federation, and admit and revoke sites.", no_args_is_help=True
)

CONFIG = Path("operator.toml")
Requests = Annotated[list[Path], typer.Argument(help="Each party's NAME.request.json.")]
Site = Annotated[str, typer.Argument(help="A site's name.")]
Offline = Annotated[
    bool, typer.Option("--offline", help="Do not send the roster: it will go as a file.")
]


@federation.command()
def create(
    name: Annotated[str, typer.Argument(help="Lower-case letters, digits and hyphens.")],
    requests: Requests,
    broker: Annotated[str, typer.Option(help="How parties reach it: mqtts://host[:port].")],
    broker_ca: Annotated[
        Path | None, typer.Option(help="The authority behind a broker that you already have.")
    ] = None,
    state: Annotated[Path, typer.Option(help="The operator's state folder.")] = Path("operator"),
    config: Config = CONFIG,
    image_size: ImageSize = None,
    classes: Classes = None,
) -> None:
    """Found a federation from the requests of its authenticators, coordinator and broker."""
    from fededauth.parties import locate_own
    from fededauth_broker.address import BrokerAddress
    from fededauth_protocol.certificates import CA_FILE, TLS_FILE, read_certificate
    from fededauth_protocol.enrolment import require_own_folder
    from fededauth_protocol.files import write_config
    from fededauth_protocol.names import AUTHENTICATORS, BROKER, COORDINATOR
    from fededauth_protocol.register import found

    address, asked = BrokerAddress(url=broker), _read(requests)
    roles = {one.identity.name: one.identity for one in asked}
    screening = AUTHENTICATORS[: max(1, len(roles.keys() & AUTHENTICATORS))]
    if lacking := [role for role in (*screening, COORDINATOR) if role not in roles]:
        raise InputError(f"Give the request of the {' and the '.join(lacking)} too.")
    if BROKER in roles and (broker_ca or address.parts.scheme != "mqtts"):
        raise InputError("With a broker's request, give an mqtts:// URL and no --broker-ca.")
    if broker_ca:
        read_certificate(broker_ca)
    if config.exists():
        locate_own(config, state)
    require_own_folder(state)
    subject = subject_from(image_size, classes)
    trust = found(state, name, [roles[one] for one in screening], roles[COORDINATOR], subject)
    authority = state / CA_FILE if BROKER in roles else broker_ca
    table = {
        "url": broker,
        "ca_file": authority and relative_to(config, authority),
        "certificate": relative_to(config, state / TLS_FILE),
    }
    if not config.exists():
        write_config(config, {"state": relative_to(config, state), "broker": table})
    elif _settings(config).broker.url != broker:
        raise InputError(f"{config} names another broker. Change it there, and run this again.")
    print(f"operator {trust.operator.fingerprint}")
    _approve(asked, config, offline=True, lost_keys=False)


@federation.command()
def approve(
    requests: Requests,
    lost_keys: Annotated[
        bool, typer.Option("--lost-keys", help="Accept new keys that the old did not sign.")
    ] = False,
    offline: Offline = False,
    config: Config = CONFIG,
) -> None:
    """Admit sites, or renew any party. First compare each fingerprint with its owner."""
    _approve(_read(requests), config, offline=offline, lost_keys=lost_keys)


@federation.command()
def revoke(
    site: Site,
    reason: Annotated[str, typer.Option(help="It goes on the roster.")],
    roll_back: Annotated[
        bool,
        typer.Option("--roll-back", help="Withdraw the releases that it influenced, and retrain."),
    ] = False,
    offline: Offline = False,
    config: Config = CONFIG,
) -> None:
    """Shut a site out for good. It can be repeated, to roll back later."""
    with _changing(config, offline=offline) as (register, _):
        register.revoke(site, reason, roll_back=roll_back)


@federation.command()
def publish(offline: Offline = False, config: Config = CONFIG) -> None:
    """Sign the roster afresh and send it. Training pauses if it is left to expire."""
    with _changing(config, offline=offline):
        pass


@federation.command()
def rotate(
    authority: Annotated[
        bool, typer.Option("--authority", help="The TLS authority, in place of the signing keys.")
    ] = False,
    offline: Offline = False,
    config: Config = CONFIG,
) -> None:
    """Replace the operator's keys. A new authority needs every party to install a new grant."""
    with _changing(config, offline=offline or authority) as (register, settings):
        if authority:
            register.replace_authority(settings.certificate_days, settings.broker.host)
        else:
            register.rotate()


@federation.command("list")
def list_members(config: Config = CONFIG, as_json: Json = False) -> None:
    """Show every member, its fingerprint, and when its certificate expires."""
    from fededauth_broker.monitoring import CERTIFICATE_NOTICE
    from fededauth_protocol.lists import Roster
    from fededauth_protocol.names import OPERATOR, date_of
    from fededauth_protocol.party import Party

    party = Party(_settings(config).state, OPERATOR)
    if (roster := party.held(Roster)) is None:
        raise InputError(f"{party.folder} holds no roster.")
    members = [
        {
            "name": one.identity.name,
            "fingerprint": one.identity.fingerprint,
            "expires": one.expires,
            "revoked": roster.revoked.get(one.identity.name),
        }
        for one in roster.members
    ]
    if as_json:
        print_json({"serial": roster.serial, "expires": roster.expires, "members": members})
        return
    print(f"Roster {roster.serial} of {roster.federation}, until {date_of(roster.expires)}")
    print(f"operator {party.keys.identity.fingerprint}")
    for one in roster.members:
        name, standing = one.identity.name, ""
        if name in roster.revoked:
            standing = f"revoked: {roster.revoked[name].reason}"
        elif one.expires:
            due = one.expires - time.time() < CERTIFICATE_NOTICE
            standing = f"until {date_of(one.expires)}{', RENEW' * due}"
        print(name, one.identity.fingerprint, standing)


@federation.command()
def influence(site: Site, config: Config = CONFIG, as_json: Json = False) -> None:
    """Ask the coordinator which releases a site's updates went into."""
    from fededauth_broker.visit import ask_each
    from fededauth_protocol.lists import Roster
    from fededauth_protocol.messages import Influence, Inquiry
    from fededauth_protocol.names import COORDINATOR, OPERATOR
    from fededauth_protocol.party import Party

    settings = _settings(config)
    party = Party(settings.state, OPERATOR)
    if (roster := party.held(Roster)) is None or site not in roster.sites:
        raise InputError(f"No site is named {site!r}.")
    (answer,) = ask_each(
        party,
        settings.broker,
        [COORDINATOR],
        lambda endpoint, peer: endpoint.ask(peer, Inquiry(site), Influence),
    ).values()
    if isinstance(answer, PeerError):
        raise FedEDAuthError(
            f"The coordinator: {answer}. Its staff can run: fededauth coordinator influence {site}"
        )
    print_influence(site, answer, as_json)


def _settings(config: Path) -> OperatorConfig:
    from fededauth.parties import OperatorConfig
    from fededauth_protocol.files import read_config

    return read_config(config, OperatorConfig)


def _read(files: list[Path]) -> list[Request]:
    from fededauth_protocol.enrolment import Request
    from fededauth_protocol.files import read_json

    requests = [read_json(file, Request) for file in files]
    for file, request in zip(files, requests, strict=True):
        try:
            request.verify()
        except PeerError as error:
            raise InputError(f"{file} is {error}. Ask its sender for a new one.") from None
    return requests


def _approve(requests: list[Request], config: Path, *, offline: bool, lost_keys: bool) -> None:
    with _changing(config, offline=offline) as (register, settings):
        days, host = settings.certificate_days, settings.broker.host
        for request in requests:
            register.approve(request, days, host, lost_keys=lost_keys)


@contextmanager
def _changing(config: Path, *, offline: bool) -> Iterator[tuple[Register, OperatorConfig]]:
    """Afterwards the roster is signed, any grants are written, and the roles are told."""
    from fededauth_broker import delivery
    from fededauth_broker.visit import ask_each
    from fededauth_protocol.certificates import read_certificates
    from fededauth_protocol.files import write_json
    from fededauth_protocol.lists import ROSTER_FILE
    from fededauth_protocol.register import open_register

    settings = _settings(config)
    address = settings.broker
    with open_register(settings.state, settings.roster_days) as register:
        yield register, settings
    authorities = read_certificates(address.ca_file) if address.ca_file else None
    for identity, grant in register.grants(f"{address.parts.scheme}://{address}", authorities):
        write_json(Path(f"{identity.name}.grant.json"), grant)
        print(f"{identity.name} {identity.fingerprint}: send it {identity.name}.grant.json")
    print(f"The roster is {settings.state / ROSTER_FILE}.")
    if offline:
        return
    bulletin = register.party.bulletin()
    answers = ask_each(
        register.party,
        address,
        register.trust.daemons,
        lambda endpoint, peer: delivery.publish(endpoint, peer, bulletin),
    )
    for role in (role for role, error in answers.items() if error is None):
        print(f"The {role} has it.")
    if faults := [f"the {role} ({error})" for role, error in answers.items() if error]:
        raise FedEDAuthError(
            f"The roster is signed, but has not reached {' or '.join(faults)}. Until it does, "
            "nothing changes there. A role passes it on once both run. If none has it, run "
            "`fededauth federation publish`, or send them the file."
        )
