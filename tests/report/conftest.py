import re

import pytest

from tests.report import chromium

PATIENCE = 180_000  # Milliseconds. Only a test that fails waits for so long.


@pytest.fixture(scope="module")
def browser():
    if not chromium.PATH:
        pytest.skip("needs chromium on PATH")
    pytest.importorskip("playwright.sync_api").expect.set_options(timeout=PATIENCE)
    with chromium.chromium("--disable-gpu") as browser:
        yield browser


@pytest.fixture(scope="module")
def window(browser):
    """An empty tab keeps it open, since a tab costs less than a window."""
    context = browser.new_context(locale="en-US", viewport={"width": 1300, "height": 1400})
    context.new_page()
    return context


@pytest.fixture
def show(browser, window, request):
    """Opens a file or a served page. The test fails if it asks elsewhere, or meets an error or its security policy."""
    if "address" in request.fixturenames:
        request.getfixturevalue("address")  # Set up first, the server stops only when the page asks no more.
    page = browser.new_page(locale="en-US", **request.param) if hasattr(request, "param") else window.new_page()
    page.set_default_timeout(PATIENCE)
    opened, requests, errors = [], [], []
    page.on("request", lambda request: request.url.startswith(("data:", "blob:")) or requests.append(request.url))
    page.on("pageerror", errors.append)
    page.on("dialog", errors.append)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))

    def show(path):
        address = path if isinstance(path, str) else path.as_uri()
        opened.append(re.split("[?#]", address)[0])
        page.goto(address)
        page.locator("main details, #empty:not(:empty)").first.wait_for()
        return page

    show.page, show.errors = page, errors
    yield show
    page.close()
    assert errors == []
    assert {re.sub(r"(state|curves|extremes|details|item|file|console)?[?#].*", "", url) for url in requests} == set(
        opened
    )
