import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("needs chromium on PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=60_000)
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=offline)


@pytest.fixture
def show(browser):
    """Opens a report. The test fails if the page makes a request, or meets an error or its own security policy."""
    page = browser.new_page(viewport={"width": 1300, "height": 1400}, locale="en-US")
    page.set_default_timeout(60_000)
    opened, requests, errors = [], [], []
    page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
    page.on("pageerror", errors.append)
    page.on("dialog", errors.append)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))

    def show(path):
        opened.append(path.as_uri())
        page.goto(path.as_uri())
        page.locator("main details, main .note").first.wait_for()
        return page

    yield show
    page.close()
    assert errors == []
    assert {url.partition("#")[0] for url in requests} == set(opened)
