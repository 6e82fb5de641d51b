"""What the command and the function `inspect` share: which release, and the operator's words."""

from pathlib import Path

from fededauth.settings import settings_from
from fededauth_agent.inspection.findings import Details
from fededauth_agent.inspection.inspector import Inspector
from fededauth_models.listing import printable
from fededauth_protocol.errors import InputError
from fededauth_protocol.files import read_config, read_json
from fededauth_protocol.release import read_release
from fededauth_protocol.trust import Trust


def open_inspector(model: Path | None, trust: Path | None, config: Path) -> Inspector:
    """Trust never comes with a release: whoever could change one could change the other."""
    if model and trust:
        return Inspector(*read_release(model, read_json(trust, Trust))[1:])
    if trust or not config.exists():
        raise InputError(
            "Give both --model, a release's folder, and --trust, your federation's trust.json; or "
            f"at an enrolled site neither, with its config in {config}."
        )
    from fededauth_agent.config import AgentConfig
    from fededauth_agent.releases import Releases

    releases = Releases(site := read_config(config, AgentConfig))
    return Inspector(*(releases.find(model) if model else releases.in_use())[1:], site.threads)


def details_of(lot_size: int | None = None, **words: str) -> Details:
    lines = {name: "\n".join(map(printable, text.splitlines())) for name, text in words.items()}
    return settings_from(Details, lines | {"lot_size": lot_size})
