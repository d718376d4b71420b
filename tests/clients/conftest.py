"""One server and one browser for the folder. Imports are late, so that collecting needs no web packages."""

import os
import re
import shutil
from pathlib import Path

import pytest

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=OFFLINE) as browser:
        yield browser


@pytest.fixture(scope="package")
def server(browser, tmp_path_factory):
    """It asks for the browser so that a skip comes before the download."""
    from tests.clients.backend import furnish
    from tests.server.running import serving

    home = tmp_path_factory.mktemp("home")
    furnish(home)
    with serving(cwd=home) as server:
        yield server


@pytest.fixture
def backend(server):
    from tests.clients.backend import Backend

    backend = Backend(server)
    yield backend
    print(backend.log())  # pytest shows it after a failure


@pytest.fixture
def page(browser, screenshots):
    with browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce") as context:
        page = context.new_page()
        yield page
        page.screenshot(path=f"{screenshots}-end.png")


@pytest.fixture
def screenshots(request, tmp_path):
    folder = Path(os.environ.get("KODKOD_SCREENSHOTS") or tmp_path)
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{request.path.stem} {request.node.name}".replace("test_", "")
    return folder / re.sub(r"\W+", "-", name).strip("-")
