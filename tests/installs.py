"""Installs trackhub as a user would, each time in a new environment outside the checkout, and uses it there."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from unittest import mock

from tests.quiet import GUARD, ROOT, SWITCHES

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
USE_TRACKER = """
import sys, warnings, numpy, trackhub
warnings.simplefilter("error", trackhub.TrackhubWarning)
name, options = sys.argv[1], dict(word.split("=") for word in sys.argv[2:])
with trackhub.HubLogger({name: options}, run_dir="run", params={"lr": 0.1}, close_timeout=120) as logger:
    logger.log_metrics({"loss": 0.5}, 1)
    logger.log_text("note", "text", 1)
    logger.log_histogram("weights", [1, 2], 1)
    logger.log_image("sample", numpy.zeros((4, 4)), 1)
    logger.log_table("samples", [{"text": "a"}], 1)
    logger.log_audio("sound", numpy.zeros(100), 1)
assert logger.flush()  # Some trackers confirm only at the close.
"""
USE_FEATURE = {
    "video": """
import numpy, trackhub
with trackhub.HubLogger(run_dir="run") as logger:
    logger.log_video("clip", numpy.zeros((4, 16, 16, 3), "uint8"), 1)
assert b"ftyp" in open(trackhub.read_run("run").videos["clip"][0].path, "rb").read()
""",
    "serve": """
import subprocess, sys, urllib.request, trackhub
trackhub.HubLogger(name="served").close()
server = subprocess.Popen([sys.executable, "-m", "trackhub", "serve", "runs", "--port=0"], stdout=subprocess.PIPE)
try:
    assert b"Plotly" in urllib.request.urlopen(server.stdout.readline().decode().strip(), timeout=120).read()
finally:
    server.kill()
""",
    "pandas": """
import subprocess, sys, trackhub
with trackhub.HubLogger(run_dir="run") as logger:
    logger.log_metrics({"loss": 1}, 1)
assert len(trackhub.read_run("run").to_pandas()) == 1
subprocess.run([sys.executable, "-m", "trackhub", "export", "run", "--output", "points.parquet"], check=True)
""",
    "lightning": f"""
import runpy, trackhub
runpy.run_path({str(ROOT / "examples/engines/with_lightning.py")!r}, run_name="__main__")
assert len(trackhub.read_runs("runs")[0].scalars["training/loss"].steps)
""",
}
USE_BUCKET = """
import json, os, sys, trackhub
os.environ.update(json.loads(sys.argv[1]))
with trackhub.HubLogger(run_dir="s3://lab/run") as logger:
    logger.log_metrics({"loss": 1}, 1)
    assert logger.flush()
"""
TRACKERS = ("tensorboard", "mlflow", "wandb", "clearml", "neptune", "visdom", "polyaxon", "trackio")
OPTIONS = {"clearml": ["offline=true"], "neptune": ["mode=offline"], "polyaxon": ["is_offline=true"]}
OLDEST_EXTRAS = ("tensorboard", "mlflow", "wandb", "lightning", "video")
OLDEST_TESTS = (
    *(f"tests/backends/test_{name}.py" for name in ("tensorboard", "mlflow", "wandb")),
    *(
        "tests/bindings/test_lightning.py",
        "tests/journal",
        "tests/runs",
        "tests/options",
        "tests/capture",
        "tests/report",
    ),
)


def run(folder, *command):
    quiet = f"import sys; sys.path.append({str(ROOT)!r}); from tests.quiet import GUARD, stay_on_loopback"
    wrapper = f"{quiet}; stay_on_loopback(); import os; os.environ['PYTHONPATH'] = str(GUARD)"
    wrapper += "; os.execv(sys.argv[1], sys.argv[1:])"
    result = subprocess.run([sys.executable, "-c", wrapper, *command], cwd=folder, capture_output=True, text=True)
    if result.returncode or "did not reach" in result.stderr:
        sys.exit(f"{command} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def install(folder, requirement):
    venv.create(folder / "env")
    pip = [sys.executable, "-m", "pip", "--python", folder / "env/bin/python", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--constraint", ROOT / "constraints.txt", requirement], check=True)
    return folder / "env/bin"


def build_wheel(folder):
    """From a copy, so that no earlier build's files can slip in."""
    shutil.copytree(ROOT / "trackhub", folder / "source/trackhub", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./source"], cwd=folder, check=True)
    return next(folder.glob("*.whl"))


def use_quickstart(folder, requirement):
    programs = install(folder, requirement)
    shutil.copy(ROOT / "examples/quickstart.py", folder)
    assert "Validation accuracy" in run(folder, programs / "python", "quickstart.py")
    assert "tensorboard: up to date" in run(folder, programs / "trackhub", "ls")
    assert "needs: pip install mlflow" in run(folder, programs / "trackhub", "backends")
    run(folder, programs / "trackhub", "report", "runs", "--output", "page.html")
    (folder / "script.py").write_text("import trackhub\nreveal_type(trackhub.read_run('x').scalars['loss'])")
    checked = run(folder, sys.executable, "-m", "mypy", "--python-executable", programs / "python", "script.py")
    assert "Series" in checked, checked


def wheel(folder):
    use_quickstart(folder, f"{build_wheel(folder)}[demo]")


def git(folder):
    use_quickstart(folder, f"trackhub-ml[demo] @ git+{ROOT.resolve().as_uri()}")


def extras(folder):
    from tests.backends.visdom_server import visdom_server
    from tests.servers import S3Server, mlflow_server

    built = build_wheel(folder)
    with ExitStack() as servers:
        with mock.patch.dict(os.environ, SWITCHES, PYTHONPATH=str(GUARD)):  # Only the servers: pip needs its index.
            visdom, mlflow = (servers.enter_context(server(folder)) for server in (visdom_server, mlflow_server))
            s3 = servers.enter_context(S3Server(folder))
        options = OPTIONS | {"visdom": [f"server={visdom.url}"]}
        uses = {name: [USE_TRACKER, name, *options.get(name, [])] for name in TRACKERS}
        uses["mlflow-skinny"] = [USE_TRACKER, "mlflow", f"tracking_uri={mlflow.url}"]
        uses["s3"] = [USE_BUCKET, json.dumps(s3.environment)]
        uses |= {name: [script] for name, script in USE_FEATURE.items()}
        assert {*uses, "all", "demo", "dev"} == set(PROJECT["optional-dependencies"]), "an extra has no check"
        for name, arguments in uses.items():
            programs = install(folder / name, f"{built}[{name}]")
            run(folder / name, programs / "python", "-c", *arguments)
            shutil.rmtree(folder / name)
            print(f"the {name} extra works by itself", flush=True)


def floors():
    """Each dependency of the core and of some extras, pinned to the oldest version that is declared."""
    extra = [line for name in OLDEST_EXTRAS for line in PROJECT["optional-dependencies"][name]]
    pins = [line.partition(",")[0].replace(">=", "==") for line in PROJECT["dependencies"] + extra]
    # An older torch from the index is a CUDA build of several gigabytes.
    return [pin for pin in pins if not pin.startswith("torch=")] + [f"torch=={version('torch').partition('+')[0]}"]


def oldest(folder):
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    tools = ["pytest", "pytest-timeout", "hypothesis", "playwright", "torchmetrics"]
    tools += ["sqlalchemy<2.1", "setuptools<81"]  # The servers of MLflow 2.22 and TensorBoard 2.20 need these.
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, build_wheel(folder), *floors(), *tools], check=True)
    environment = os.environ | {"PYTHON_WITH_NEW_WANDB": sys.executable}
    subprocess.run([python, "-m", "pytest", *OLDEST_TESTS], cwd=ROOT, env=environment, check=True)


if __name__ == "__main__":
    for check in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            {"wheel": wheel, "git": git, "extras": extras, "oldest": oldest}[check](Path(scratch))
        print(f"install from {check}: passed", flush=True)
