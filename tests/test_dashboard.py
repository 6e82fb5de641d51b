import asyncio
import http.client
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec.structs import replace

from browser import shown_images
from fededauth_coordinator import history
from fededauth_coordinator.config import DashboardSettings
from fededauth_coordinator.dashboard.server import Dashboard, beside_the_coordinator, serving
from fededauth_coordinator.ledger import Ledger
from fededauth_coordinator.round import Contribution
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import write_atomically
from fededauth_protocol.identity import Keys
from fededauth_protocol.tags import verify_tag
from parties import play, record_of, until

ANY_PORT = DashboardSettings(port=0)


def row(page, site):
    return page.locator("#roster tr", has_text=site)


def test_it_follows_a_live_round_without_a_reload(federation, stage, page):
    folder, steps = federation.folder / "coordinator", []

    async def script(quick, slow):
        await asyncio.gather(quick.join(), slow.join())
        await quick.take_turn(1)
        await until(lambda: steps)
        with pytest.raises(PeerError):
            await slow.send(await slow.orders.get(), b"no tensors")
        await until(lambda: len(steps) > 1)

    def federate():
        coordinator, *sites = stage()
        play(script(*sites), coordinator, *sites, seconds=60)

    # Playwright has this thread's event loop.
    with ThreadPoolExecutor(1) as pool, serving(Dashboard(folder, ANY_PORT)) as url:
        page.goto(url)
        running = pool.submit(federate)
        try:
            page.get_by_text("Waiting for lab-b.").wait_for()
            assert "1 of 2 sites have answered" in page.inner_text("#now")
            row(page, "lab-a").filter(has_text="s ago").wait_for()
            assert "present\tvalid" in row(page, "lab-a").inner_text()
            assert "never joined\tnone shown" in row(page, "lab-c").inner_text()
            steps.append("seen")
            page.locator("#refusals tr", has_text="lab-b").get_by_text("safetensors").wait_for()
        finally:
            steps += ["done"] * 2
        running.result()
        page.get_by_text("The coordinator is not running.").wait_for()
    page.get_by_text("out of date").wait_for()


def test_a_thousand_sites_and_a_rollback(federation, page):
    names, folder = [f"site-{n:04}" for n in range(997)], federation.folder / "coordinator"
    with federation.register() as register:
        for name in names:
            register.admit(Keys.generate(name).identity)
    with closing(Ledger(federation.party("coordinator"))) as ledger:
        blobs = (ledger.blobs.put(b""),) * 2
        ledger.commit(0, blobs, time.time())
        for number, site in enumerate(("lab-a", "lab-b", "lab-a"), 1):
            signed = federation.tag(site)
            tag = verify_tag(signed, federation.trust, federation.identities[site], 0)
            ledger.commit(
                number, blobs, time.time(), [Contribution(tag, signed, None, blobs[0], None)]
            )
            write_atomically(history.release_folder(folder, number) / "model.onnx", b"")
            ledger.end_training(blobs[0], [], record_of(b"", ledger.head(), number))
            if site == "lab-b":
                ledger.roll_back(site)
        ledger.add_contacts(dict.fromkeys(names, time.time()))
        ledger.add_refusal("site-0777", 2, "<img src=x onerror=alert(1)>" + "x" * 300)
    with serving(Dashboard(folder, ANY_PORT)) as url:
        page.goto(url)
        assert shown_images(page) == 0
        assert len(page.content()) < 50_000
        assert page.locator("#releases td:nth-child(2)").all_inner_texts() == [
            *("current", "withdrawn", "replaced")
        ]
        assert "From round 1, by rounds 3 to 3" in page.inner_text("#releases")
        page.get_by_text("Next").click()
        page.get_by_text("Page 2 of 20").wait_for()
        page.get_by_label("Find a site").fill("0777")
        row(page, "site-0777").wait_for()
        assert page.locator("#roster tr").count() == 2
        assert "<img src=x" in page.inner_text("#refusals")


def test_it_is_read_only_and_on_loopback(federation, stage, caplog):
    config = stage()[0]._config
    server = Dashboard(config.state, ANY_PORT)
    assert server.server_address[0] == DashboardSettings().host == "127.0.0.1"

    def status(method, path, **headers):
        with closing(http.client.HTTPConnection(*server.server_address)) as connection:
            connection.request(method, path, headers=headers)
            return connection.getresponse().status

    with serving(server):
        assert status("GET", "/?page=-1&state=%00&search=%27") == 200
        assert status("GET", "/", Host="rebound.example") == 403
        assert status("GET", "/keys.pem") == status("GET", "/../keys.pem") == 404
        assert status("POST", "/") == 501
        taken = replace(config, dashboard=DashboardSettings(port=server.server_port))
        with beside_the_coordinator(taken):
            assert "Going on without the dashboard" in caplog.text
    with pytest.raises(InputError, match="neither a run"):
        Dashboard(federation.folder / "lab-a", ANY_PORT)
