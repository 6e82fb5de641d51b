"""Each place where we parse what others wrote, with valid inputs to start from."""

import hashlib
import io
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from onnx import TensorProto, helper
from PIL import Image

from fededauth.parties import CONFIGS
from fededauth_broker.address import BrokerAddress
from fededauth_coordinator.gate import TagGate
from fededauth_models.deltas import check_delta, decode, encode
from fededauth_models.images import opened, read_photo
from fededauth_models.labelling import label_files
from fededauth_models.vetting import require_plain_graph
from fededauth_protocol import auditing, backup, envelope, events, messages
from fededauth_protocol.audit import START, Entry, Head, line_of
from fededauth_protocol.blobs import Offer
from fededauth_protocol.enrolment import Grant, Request, make_request
from fededauth_protocol.files import read_config, read_json, write_json
from fededauth_protocol.identity import KEYS_FILE, Keys
from fededauth_protocol.lists import Bulletin, Roster, TagList
from fededauth_protocol.party import Party
from fededauth_protocol.register import found, open_register
from fededauth_protocol.release import Metrics, Rates, Release, Scoring, Share, verify_release
from fededauth_protocol.signed import Signed, _signed_bytes, sign
from fededauth_protocol.subject import Subject
from fededauth_protocol.tags import Tag, Ticket, Voucher, verify_tag
from fededauth_protocol.tensors import pack, unpack
from fededauth_protocol.trust import Trust
from fededauth_simulation.splits import read_makers

CONFIG = b"""state = "s"\nimages = 'a\\b'\nthreads = 2\n[broker]\nurl = "mqtts://u:p@a.example:443"
proxy = "http://proxy.example:3128"\n[monitoring]\nmetrics_port = 9000\n"""
OTHER_CONFIGS = {
    "coordinator": b'validation = "v"\n[rounds]\nrule = "krum"\ncohort = 9\n[training]\nepochs = 1',
    "authenticator": b'golden = "g"\n[policy.suspicion]\nexponent = 2.0\n[encoder]\nstd=[1,1,1]',
}


@dataclass(frozen=True)
class Target:
    seeds: list[bytes]
    parse: Callable[[bytes], object]


def targets(folder: Path) -> dict[str, Target]:
    def file(data: bytes, name: str = "input") -> Path:
        (folder / name).write_bytes(data)
        return folder / name

    def config(data: bytes) -> object:
        role = next((r for r, text in OTHER_CONFIGS.items() if text[:6] in data), "agent")
        return read_config(file(data), CONFIGS[role])

    def image(data: bytes) -> object:
        with opened(file(data)) as stream:
            return read_photo(stream, 32)

    def url(data: bytes) -> object:
        broker, _, proxy = data.decode(errors="replace").partition(" ")
        address = BrokerAddress(url=broker, proxy=proxy or None)
        return str(address), address.proxy_options

    weights = {"conv": np.ones((2, 2, 3, 3), np.float32), "running_var": np.ones(2, np.float32)}

    def update(data: bytes) -> object:
        check_delta(tensors := unpack(data), weights)
        return decode(tensors)

    broker = b'\n[broker]\nurl = "mqtt://127.0.0.1"'
    configs = [CONFIG, *(b'state = "s"\n' + text + broker for text in OTHER_CONFIGS.values())]
    return _signed_targets(folder, file) | {
        "config": Target(configs, config),
        "broker URL": Target([b"mqtts://u:p%40@a.example:443 http://u:p@[::1]:3128"], url),
        "update": Target([pack(encode(weights))], update),
        "ONNX graph": Target([_graph()], require_plain_graph),
        "image": Target(_images(), image),
        "manifest": Target(
            [b'file,maker\ntrain/authentic/1.png,"a, b"\n'],
            lambda data: read_makers(file(data, "manifest.csv"), ["train/authentic/1.png"]),
        ),
        "labels": Target(
            ['Lot 7\nfile;label\n"a;é.png";fake\nC:\\x\\007;Genuine\n'.encode()],
            lambda data: label_files(file(data, "labels.csv"), Subject()),
        ),
        "backup": Target([_archive()], lambda data: backup.open_archive(file(data))[0].close()),
    }


def _signed_targets(folder: Path, file: Callable[[bytes], Path]) -> dict[str, Target]:
    names = ("authenticator", "coordinator", "lab")
    requests = {name: make_request(folder / name, name) for name in names}
    found(
        folder / "operator",
        "f",
        [requests[names[0]].identity],
        requests[names[1]].identity,
        Subject(),
    )
    founding = Party(folder / "operator")
    with open_register(folder / "operator") as register:
        for request in requests.values():
            register.approve(request, 30, "localhost")
        register.rotate()
    operator, trust, grant = register.party, register.trust, next(register.grants("", None))[1]
    keys = {name: Keys.load(folder / name) for name in names}
    site, encoded = keys["lab"].identity, msgspec.json.encode

    def resigned(signer: Keys, seed: Signed, parse: Callable[[Signed], object]) -> Target:
        def check(data: bytes) -> object:
            text = data.decode(errors="replace")
            return parse(Signed(text, signer.sign(_signed_bytes(text))))

        return Target([seed.text.encode()], check)

    def stored(seed: object, parse: Callable = lambda _: None) -> Target:
        return Target([encoded(seed)], lambda data: parse(read_json(file(data), type(seed))))

    digests = dict.fromkeys(("dataset", "encoder", "golden_set", "policy"), START)
    times = {"federation": "f", "serial": 1, "issued": 0, "expires": time.time() + 1e6}
    tag = Tag(site="lab", site_key=site.fingerprint, class_counts=(1, 1), **digests, **times)
    tag = sign(keys["authenticator"], tag)
    head = sign(
        keys["coordinator"], Head(federation="f", role="coordinator", entries=0, digest=START)
    )
    tag_list = sign(keys["authenticator"], TagList(revoked={"lab": 1}, head=head, **times))
    release = Release(
        federation="f",
        rounds=1,
        created=0,
        model=START,
        weights=START,
        image_size=64,
        classes=("a", "b"),
        preprocessing="chip-crop/1",
        scoring=Scoring(4, 3, 2, 0.95, 0.5),
        validation=Metrics(*[1] * 7),
        rates=Rates(*[Share.of(1, 2)] * 6),
        audit=head,
    )
    happenings = [events.TagShown(tag, "lab"), events.TagListTaken(tag_list, "authenticator")]
    happenings += [events.Released(1, START)]
    happenings += [events.RoundClosed(1, START, ()), events.RolledBack("lab", 0)]
    entries = [
        sign(
            keys["coordinator"], Entry(federation="f", number=1, previous=START, time=1, event=one)
        )
        for one in happenings
    ]

    def log(data: bytes) -> None:
        history = auditing._History(trust, auditing.Report({}))
        for entry, _ in auditing.read_lines(io.BytesIO(data), "coordinator", trust):
            history.follow(entry)

    def bulletin(one: Bulletin) -> object:
        return one.verify(founding.trust.following(one.amendments), Roster).sites

    entry = resigned(keys["coordinator"], entries[0], lambda signed: log(line_of(signed)))
    roster = operator.bulletin()
    write_json(folder / "gate/trust.json", founding.trust)
    write_json(folder / "gate/roster.json", roster)
    unrevoked = sign(keys["authenticator"], TagList(revoked={}, head=head, **times))
    write_json(folder / "gate/tag-list.json", Bulletin("authenticator", (), unrevoked))
    ticket = encoded(Ticket("lab", sign(keys["lab"], Voucher(tag=tag, context="1", payload=START))))
    return _wire_targets(keys["lab"], keys["coordinator"], trust, tag) | {
        "ticket": Target([ticket], lambda data: TagGate(folder / "gate", "1").admit(data, b"")),
        "key file": Target(
            [(folder / "lab" / KEYS_FILE).read_bytes()],
            lambda data: Keys.load(folder, file(data).name),
        ),
        "trust file": stored(trust),
        "request file": stored(requests["lab"], Request.verify),
        "request": resigned(
            keys["lab"], requests["lab"].claim, lambda s: Request(site, s).verify()
        ),
        "grant file": stored(grant, Grant.verify),
        "grant": resigned(
            operator.keys, grant.admission, lambda s: Grant(grant.operator, s).verify()
        ),
        "list file": stored(roster, bulletin),
        "roster": resigned(
            operator.keys, roster.signed, lambda s: s.verify(trust.operator, Roster)
        ),
        "tag list": resigned(
            keys["authenticator"], tag_list, lambda s: s.verify(trust.authenticators[0], TagList)
        ),
        "amendment": resigned(founding.keys, trust.amendments[0], founding.trust.amended),
        "tag": resigned(keys["authenticator"], tag, lambda s: verify_tag(s, trust, site, 1)),
        "release": resigned(
            keys["coordinator"],
            sign(keys["coordinator"], release),
            lambda s: verify_release(s, trust),
        ),
        "audit log": Target([line_of(one) for one in entries], log),
        "audit entry": Target([one.text.encode() for one in entries], entry.parse),
    }


def _wire_targets(site: Keys, reader: Keys, trust: Trust, tag: Signed) -> dict[str, Target]:
    peers = {site.name: site.identity, reader.name: reader.identity}
    writing, reading = (envelope.Envelopes(keys, trust, peers) for keys in (site, reader))
    topic, blob, id_ = writing.outbox(reader.name), Offer(b"").to(reader.name), bytes(16)
    contents = [messages.Join(tag), messages.Update(1, START, tag, blob), messages.Inquiry("lab")]
    contents += [messages.Train(1, blob, blob, messages.Recipe(0.1, 2, 1, 2, 0), 1)]
    contents += [messages.Submission(START, START, blob), messages.Status("a", ("b",), {"c": "d"})]
    letters = [messages.Letter(id_, "request", content) for content in contents]
    transfers = [messages.Pull(id_, (0, 1, 70000)), messages.Receipt(id_), messages.Gone(id_)]

    def signed(kind: int) -> Callable[[bytes], object]:
        def parse(body: bytes) -> object:
            header = envelope._HEADER.pack(envelope.VERSION, trust.epoch, kind)
            context = envelope._context(topic, header)
            body = reader.identity.seal(body, context) if kind else body
            signature = site.sign(context + hashlib.sha256(body).digest())
            return reading.unwrap(topic, header + signature + body)

        return parse

    wrapped = [writing.wrap(reader.name, message)[1] for message in (letters[0], transfers[0])]
    return {
        "envelope": Target(wrapped, lambda data: reading.unwrap(topic, data)),
        "letter": Target([*map(msgspec.json.encode, letters)], signed(1)),
        "transfer": Target([*map(msgspec.msgpack.encode, transfers)], signed(0)),
    }


def _graph() -> bytes:
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 2]) for name in "xy"]
    weight = helper.make_tensor("w", TensorProto.FLOAT, [2], [1, 2])
    nodes = [helper.make_node("Mul", ["x", "w"], ["y"])]
    graph = helper.make_graph(nodes, "g", ends[:1], ends[1:], [weight])
    return helper.make_model(graph).SerializeToString()


def _images() -> list[bytes]:
    pixels, exif, files = np.random.default_rng(0).integers(255, size=(9, 12, 3)), Image.Exif(), []
    exif[0x0112] = 6
    colour, deep = (
        Image.fromarray(pixels.astype("u1")),
        Image.fromarray(pixels[..., 0].astype("u2")),
    )
    forms = [(colour, kind) for kind in ("PNG", "JPEG", "TIFF", "BMP", "WEBP")]
    for image, kind in [*forms, (deep, "PNG"), (deep, "TIFF"), (colour.convert("P"), "PNG")]:
        image.save(buffer := io.BytesIO(), kind, exif=exif)
        files.append(buffer.getvalue())
    return files


def _archive() -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        manifest = backup.Manifest(1, "lab", 0, bytes(16), b"keys")
        archive.writestr("backup.json", msgspec.json.encode(manifest))
        archive.writestr("blobs/a", b"data")
    return buffer.getvalue()
