import shutil

import pytest

from tests.viewer import pages

OFFLINE = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@pytest.fixture(scope="session")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        yield launched
        launched.close()


@pytest.fixture(scope="session")
def watched_tab(browser):
    """One tab for all tests, with what it has complained of and asked for."""
    tab, trouble, requests = browser.new_page(viewport={"width": 1440, "height": 900}), [], []
    tab.on("console", lambda message: trouble.append(message.text))
    tab.on("pageerror", lambda error: trouble.append(error.stack))
    tab.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    tab.on("request", lambda request: requests.append(request.url))
    return tab, trouble, requests


@pytest.fixture
def visit(watched_tab, tmp_path):
    """Opens HTML from a file. The test fails if the page logs, throws or fetches anything."""
    tab, trouble, requests = watched_tab
    opened = []

    def open_page(html):
        path = tmp_path / f"page{len(opened)}.html"
        path.write_text(html, encoding="utf-8")
        opened.append(path.as_uri())
        tab.goto(opened[-1])
        return tab

    trouble.clear()
    requests.clear()
    yield open_page
    assert trouble == []
    assert requests == opened


@pytest.fixture
def ring(script):
    """Each rank has one threadblock of seven steps, so rank r's step s is row 7r + s."""
    return script(pages.RING, "ring.py")
