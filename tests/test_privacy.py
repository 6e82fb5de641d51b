"""What a subscriber to `#` sees of a whole federation."""

import zlib

import numpy as np
import pytest

from fededauth_models.folders import read_folder
from fededauth_protocol.blobs import decrypt
from fededauth_protocol.envelope import Envelopes
from fededauth_protocol.errors import PeerError
from fededauth_protocol.files import read_json
from fededauth_protocol.identity import Keys
from fededauth_protocol.lists import Roster
from fededauth_protocol.messages import Blob, Chunk, Delivery, Letter
from fededauth_protocol.party import Party
from fededauth_protocol.subject import Subject
from fededauth_protocol.tensors import unpack
from fededauth_protocol.trust import Trust
from parties import TINY, fededauth, plain_client

PIECE = 24


def test_a_subscriber_recovers_no_embedding_update_or_model(corpus, broker, encoder, tmp_path):
    run = tmp_path / "run"
    with plain_client(broker, "#") as (_, heard):
        options = ("--agents", 2, "--rounds", 1, "--broker", broker.url, *TINY)
        fededauth("simulate", "--data", corpus, "--out", run, *options)
    trust = read_json(run / "trust.json", Trust)
    peers = {"authenticator": trust.authenticators[0], "coordinator": trust.coordinator}
    peers |= Party(run / "operator").held(Roster).sites
    keys = {name: Keys.load(run / ("sites" if "site" in name else "") / name) for name in peers}
    operator = Keys.load(run / "operator")

    # With the recipients' keys the capture gives up everything, so nothing went another way.
    offers, chunks = {}, {}
    for topic, payload in heard:
        recipient, sender = topic.split("/")[2:]
        if sender == "authenticator" and recipient == "coordinator":
            continue  # Its tag list, offered before the coordinator was started.
        _, message = Envelopes(keys[recipient], trust, peers).unwrap(topic, payload)
        if isinstance(message, Chunk):
            chunks.setdefault(message.blob, {})[message.index] = message.data
        elif isinstance(message, Letter):
            content = getattr(message.content, "release", None)
            content = content if isinstance(content, Delivery) else message.content
            for field in content.__struct_fields__:
                if isinstance(blob := getattr(content, field), Blob):
                    offers[blob] = f"{type(content).__name__}.{field}"
            other_site = "site-02" if recipient == "site-01" else "site-01"
            for insider in (operator, keys[other_site]):
                posing = Keys(recipient, insider.signing, insider.sealing)
                with pytest.raises(PeerError, match="not sealed"):
                    Envelopes(posing, trust, peers).unwrap(topic, payload)
    secrets = {}
    for blob, kind in offers.items():
        if kind == "Publish.bulletin":  # The roster, for an authenticator that has been stopped.
            continue
        ciphertext = b"".join(data for _, data in sorted(chunks[blob.id].items()))
        secrets.setdefault(kind, []).append(decrypt(blob, ciphertext))
    assert set(secrets) == {
        *("Terms.encoder", "Submission.embeddings", "Update.delta"),
        *("Train.model", "Train.frozen", "Delivery.model"),
    }
    photos = read_folder(run / "sites/site-01/images", Subject()).pixels
    sent = [unpack(data)["embeddings"] for data in secrets["Submission.embeddings"]]
    assert any(np.allclose(vectors[:1], encoder.embed(photos[:1]), atol=1e-3) for vectors in sent)
    assert secrets["Delivery.model"] == [(run / "release/model.onnx").read_bytes()]

    # Without them it holds no piece of any of those, no key, no photo, no word of a tag or list.
    wire = b"".join(payload for _, payload in heard)
    needles = [b'"dtype"', b"class_counts", b"verified", photos[0].tobytes()[6000:6024]]
    needles += [b"roster/1", b"tag-list/1"]
    needles += [blob.key for blob in offers]
    for data in (data for of_kind in secrets.values() for data in of_kind):
        needles += [data[at : at + PIECE] for at in range(0, len(data) - PIECE, len(data) // 4)]
    assert not [needle for needle in needles if needle in wire]
    sample = b"".join(parts[0] for parts in chunks.values())
    assert len(zlib.compress(sample)) > len(sample)
