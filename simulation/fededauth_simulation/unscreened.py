"""With screening off, the simulation signs every site's tag itself.

No authenticator has a setting that passes everyone, so none can be deployed that way.
"""

import time
from contextlib import closing

import numpy as np

from fededauth_agent.ledger import Ledger
from fededauth_authenticator.findings import Finding
from fededauth_models.folders import read_folder
from fededauth_protocol.federation import Trust
from fededauth_protocol.identity import Keys
from fededauth_protocol.messages import Decision
from fededauth_protocol.names import digest_of
from fededauth_protocol.signed import sign
from fededauth_protocol.tags import Tag
from fededauth_simulation.layout import RunFolder
from fededauth_simulation.sites import Site

_LIFETIME = 30 * 86400


def grant_tag(run: RunFolder, trust: Trust, site: Site) -> Finding:
    images, now, nothing = read_folder(run.images(site), trust.subject), time.time(), digest_of(b"")
    authentic, counterfeit = np.bincount(images.labels, minlength=2).tolist()
    finding = Finding(
        verdict="verified" if len(images) > 1 else "insufficient",
        score=0.0,
        reasons=(),
        class_counts=(authentic, counterfeit),
        published=None,
        p_values={},
        drivers={},
        notes=(),
    )
    if finding.verdict != "verified":
        return finding
    tag = Tag(
        federation=trust.federation,
        epoch=trust.epoch,
        site=site.id,
        site_key=Keys.load(run.site(site)).identity.fingerprint,
        dataset=images.digest(),
        class_counts=(authentic, counterfeit),
        encoder=nothing,
        golden_set=nothing,
        policy=nothing,
        serial=1,
        issued=now,
        expires=now + _LIFETIME,
    )
    with closing(Ledger(run.site(site))) as ledger:
        ledger.add_decision(Decision(sign(Keys.load(run.authenticator), tag), verified=True))
    return finding
