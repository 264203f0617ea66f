import shutil

import pytest

from tests.helpers import TIMEOUT_S
from tests.web.support import serving

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server"
)


@pytest.fixture
def served(project):
    with serving(project) as made:
        yield made


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT_S * 1000 / 4)
    with sync_playwright() as playwright:
        made = playwright.chromium.launch(executable_path=BROWSER, args=FLAGS.split())
        yield made
        made.close()


@pytest.fixture
def page(browser, served):
    """A tab. No script may fail in it, break the content policy or ask another server."""
    context = browser.new_context(viewport={"width": 1280, "height": 900}, reduced_motion="reduce")
    made, faults = context.new_page(), []
    made.on("pageerror", lambda error: faults.append(error.stack))
    made.on("console", lambda note: "Content Security" in note.text and faults.append(note.text))
    made.on("request", lambda r: r.url.startswith(f"{served.origin}/") or faults.append(r.url))
    yield made
    context.close()
    assert faults == []
