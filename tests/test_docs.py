import importlib
import re
import subprocess
import sys

import pytest

from tests.helpers import run_script
from tests.quiet import ROOT
from tests.test_public_api import MODULES
from trackhub.testing.backend_contract import CAPABILITIES

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TRACKERS = ["tensorboard", "mlflow", "wandb", "clearml", "neptune", "visdom", "polyaxon", "trackio"]


def name_of(page):
    return str(page.relative_to(ROOT))


def samples_in(page):
    blocks = re.findall(r"(<!-- not run: .+ -->\n)?```python\n((?s:.*?))```", page.read_text())
    return [code for excuse, code in blocks if not excuse]


@pytest.mark.parametrize("page", [page for page in PAGES if samples_in(page)], ids=name_of)
def test_the_samples_run(page):
    result = run_script("\n".join(samples_in(page)))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_table_of_capabilities_is_what_the_backends_declare():
    rows = dict(
        re.findall(r"(?m)^\| ([^|]+) \| ((?:(?:yes|no) \| ?){8})$", (ROOT / "docs/trackers/README.md").read_text())
    )
    lacks = [importlib.import_module(f"tests.backends.test_{name}").TestContract.lacks for name in TRACKERS]
    claims = {
        name: claim for name, claim in CAPABILITIES.items() if name not in ("kinds", "labels", "source", "verify")
    }
    assert {claim.lower(): re.findall(r"\w+", cells) for claim, cells in rows.items()} == {
        claim.lower(): ["no" if name in lacking else "yes" for lacking in lacks] for name, claim in claims.items()
    }


def test_the_site_builds_and_its_reference_has_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    reference = "".join(page.read_text() for page in (tmp_path / "api").glob("*.html"))
    names = [f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__]
    assert [name for name in names if f'id="{name}"' not in reference] == []
