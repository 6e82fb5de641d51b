"""With screening off, the simulation signs every site's tag itself.

No authenticator has a setting that passes everyone, so none can be deployed that way.
"""

import time
from contextlib import closing

import numpy as np

from fededauth_agent.ledger import Ledger, is_decided
from fededauth_authenticator.findings import Finding
from fededauth_authenticator.ledger import Ledger as AuthenticatorLedger
from fededauth_models.folders import read_folder
from fededauth_protocol.events import Decided
from fededauth_protocol.identity import Keys
from fededauth_protocol.messages import Decision
from fededauth_protocol.names import digest_of
from fededauth_protocol.party import Party
from fededauth_protocol.signed import sign
from fededauth_protocol.tags import Tag
from fededauth_simulation.layout import RunFolder
from fededauth_simulation.sites import Site

_LIFETIME = 3650 * 86400


def grant_tags(run: RunFolder, sites: list[Site]) -> dict[str, Finding]:
    trust, findings = Party(run.coordinator).trust, dict[str, Finding]()
    for authenticator in trust.authenticators:
        own = [site for site in sites if trust.authenticator_of(site.id) == authenticator]
        with closing(AuthenticatorLedger(Party(run.path / authenticator.name))) as signer:
            findings |= {site.id: _grant_tag(run, signer, site) for site in own}
            signer.issue_tag_list(_LIFETIME / 86400)
        run.pass_on_tag_list(signer.folder)
    return findings


def _grant_tag(run: RunFolder, signer: AuthenticatorLedger, site: Site) -> Finding:
    trust = signer.party.trust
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
    if finding.verdict != "verified" or is_decided(run.site(site)):
        return finding
    tag = Tag(
        federation=trust.federation,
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
    signed = sign(signer.party.keys, tag)
    with signer.transaction():
        signer.log(Decided(site.id, "verified", signed))
    with closing(Ledger(run.site(site))) as ledger:
        ledger.add_decision(Decision(signed, verified=True))
    return finding
