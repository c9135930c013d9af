import re
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("needs chromium on PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=60_000)
    offline = ["--disable-background-networking", "--no-proxy-server"]
    offline.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=offline)


@pytest.fixture
def show(browser, request):
    """Opens a file or a served page. The test fails if it asks elsewhere, or meets an error or its security policy."""
    device = getattr(request, "param", {"viewport": {"width": 1300, "height": 1400}})
    page = browser.new_page(locale="en-US", **device)
    page.set_default_timeout(60_000)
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

    yield show
    page.close()
    assert errors == []
    assert {re.sub(r"(state|curves|extremes|details|item|file|console)?[?#].*", "", url) for url in requests} == set(
        opened
    )
