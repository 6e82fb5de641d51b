"""`enrol`: what every party but the operator does to join."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fededauth_protocol.errors import InputError, PeerError

if TYPE_CHECKING:
    from fededauth_protocol.enrolment import Admission

enrol = typer.Typer(help="Join a federation, or renew.", no_args_is_help=True)

State = Annotated[Path | None, typer.Option(help="The party's state folder.  [default: its name]")]


@enrol.command()
def request(
    name: Annotated[str, typer.Argument(help="A site's, or authenticator, coordinator or broker.")],
    state: State = None,
    rotate: Annotated[bool, typer.Option("--rotate", help="Change to new keys.")] = False,
) -> None:
    """Make keys, and a request to send to the operator. The same command renews a certificate."""
    from fededauth_protocol.enrolment import make_request
    from fededauth_protocol.files import write_json
    from fededauth_protocol.names import OPERATOR, check_name

    if check_name(name) == OPERATOR:
        raise InputError("The operator gets its keys from: fededauth federation create")
    made, file = make_request(state or Path(name), name, rotate=rotate), f"{name}.request.json"
    write_json(Path(file), made)
    print(f"{name} {made.identity.fingerprint}")
    print(f"Send {file} to the operator, and read them this fingerprint by another channel.")


@enrol.command()
def install(
    file: Annotated[Path, typer.Argument(help="A grant; or a roster.json or a tag list.")],
    state: State = None,
    images: Annotated[
        Path | None, typer.Option(help="A site's photos, the golden set or the validation set.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="The config to write, if absent.  [default: ROLE.toml]")
    ] = None,
    proxy: Annotated[str | None, typer.Option(help="http://[user:password@]host:port")] = None,
    expect: Annotated[
        list[str] | None,
        typer.Option(help="A role's fingerprint that you got from its owner. May be repeated."),
    ] = None,
) -> None:
    """Pin the federation's keys, store the certificate, and write a config."""
    from fededauth_protocol import enrolment
    from fededauth_protocol.files import read_json, write_config
    from fededauth_protocol.lists import Bulletin
    from fededauth_protocol.names import AGENT, COORDINATOR, OPERATOR, role_of
    from fededauth_protocol.party import Party

    kinds: Any = enrolment.Grant | Bulletin | enrolment.Request
    if isinstance(received := read_json(file, kinds), enrolment.Request):
        raise InputError(f"{file} is a request. Send it to the operator, and install their grant.")
    try:
        if isinstance(received, Bulletin):
            if state is None:
                raise InputError("Say with --state whose folder the list is for.")
            taken = Party(state).take(received)
            print(f"Installed {taken.TITLE} {taken.serial}. A running daemon takes it up.")
            return
        admission = received.verify()
    except PeerError as error:
        raise InputError(f"{file} is {error}. Ask its sender for the current one.") from None
    name, roles = admission.identity.name, admission.trust.roles
    if role_of(name) == AGENT:  # It deals with no other authenticator.
        own = (OPERATOR, admission.trust.authenticator_of(name).name, COORDINATOR)
        roles = {role: roles[role] for role in own}
    _require_fingerprints(expect or [], [one.fingerprint for one in roles.values()])
    state, config = state or Path(name), config or Path(f"{role_of(name)}.toml")
    table = _new_config(admission, state, config, images, proxy)
    enrolment.install(state, admission)
    if table:
        write_config(config, table)
    print(f"{name} is enrolled in {admission.trust.federation}. Compare these with their owners:")
    for role, identity in roles.items():
        print(f"  {role} {identity.fingerprint}")
    print(f"Start it with: fededauth {role_of(name)} run --config {config}")


def _require_fingerprints(expected: list[str], actual: list[str]) -> None:
    for text in expected:
        digits = "".join(text.lower().split()).removeprefix("sha256:")
        if len(digits) < 20:
            raise InputError("Give at least the first 20 digits of a fingerprint.")
        if not any(one.startswith(f"sha256:{digits}") for one in actual):
            raise InputError(f"No role in this grant has the fingerprint {text}. Do not trust it.")


def _new_config(
    admission: Admission, state: Path, config: Path, images: Path | None, proxy: str | None
) -> dict[str, Any] | None:
    """None for a renewal, which leaves the config as it is."""
    from fededauth.cli.options import relative_to
    from fededauth.parties import IMAGE_KEYS
    from fededauth_broker.address import BrokerAddress, is_loopback
    from fededauth_models.labelling import label_files
    from fededauth_protocol.certificates import CA_FILE, TLS_FILE
    from fededauth_protocol.names import role_of

    role = role_of(admission.identity.name)
    if config.exists():
        _require_fitting(config, state, images, proxy)
        return None
    address = BrokerAddress(url=admission.broker, proxy=proxy)
    table: dict[str, Any] = {"state": relative_to(config, state)}
    if role == "broker":
        host = address.host if is_loopback(address.host) else "0.0.0.0"
        return table | {"host": host.replace("localhost", "127.0.0.1"), "port": address.port}
    if images is None or not images.is_dir():
        what = {"agent": "the site's photos"}.get(role, f"the {IMAGE_KEYS[role]} set")
        raise InputError(f"Give --images the folder of {what}. It must exist.")
    label_files(images, admission.trust.subject).require_sound()
    broker = {
        "url": address.url,
        "ca_file": relative_to(config, state / CA_FILE) if admission.broker_ca else None,
        "certificate": relative_to(config, state / TLS_FILE),
        "proxy": proxy,
    }
    return table | {IMAGE_KEYS[role]: relative_to(config, images), "broker": broker}


def _require_fitting(config: Path, state: Path, images: Path | None, proxy: str | None) -> None:
    """A config may have been edited, so it is never written again."""
    from fededauth.parties import IMAGE_KEYS, locate_own
    from fededauth_broker.server import BrokerConfig

    own = (located := locate_own(config, state)).config
    if isinstance(own, BrokerConfig):
        return
    if images and getattr(own, key := IMAGE_KEYS[located.role]).resolve() != images.resolve():
        raise InputError(f"{config} names another folder. Change `{key}` there, or drop --images.")
    if proxy and proxy != own.broker.proxy:
        raise InputError(f"{config} exists. Set `proxy` under [broker] there, and drop --proxy.")
