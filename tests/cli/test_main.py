"""A command loads only what it needs."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import run_script
from tests.quiet import ROOT
from trackhub import HubLogger
from trackhub.cli.main import COMMANDS


def loaded_by(*lines):
    result = run_script(f"""
        import sys
        from trackhub.cli.main import main
        for line in {lines!r}:
            try:
                code = main(line.split())
            except SystemExit as exit:
                code = exit.code
            assert code == 0, line
        print(*sys.modules)
    """)
    assert result.returncode == 0, result.stderr
    return set(result.stdout.splitlines()[-1].split())


def test_the_list_of_commands_loads_none_of_them():
    loaded = loaded_by("--help")
    assert {name for name in loaded if name.startswith("trackhub.cli.")} == {"trackhub.cli.main"}
    assert not loaded & {"numpy", "torch"}


def test_a_commands_help_needs_no_torch_and_no_extra():
    assert not loaded_by(*(f"{name} --help" for name in COMMANDS)) & {"torch", "plotly", "trackhub.report.server"}


@pytest.mark.parametrize("line", ["ls run", "label run --tag new", "sync run --to tensorboard"])
def test_a_light_command_loads_no_torch_and_draws_nothing(line):
    HubLogger(run_dir="run", provenance=False).close()
    assert not loaded_by(line) & {"torch", "plotly", "trackhub.report"}


@pytest.mark.parametrize("is_uninstalled", [False, True])
def test_it_says_so_if_the_unrelated_package_has_overwritten_ours(is_uninstalled):
    Path("trackhub/cli").mkdir(parents=True)
    shutil.copy(ROOT / "trackhub/cli/main.py", "trackhub/cli")
    if not is_uninstalled:
        Path("trackhub/__init__.py").write_text("class Hub: ...")
    command = [
        sys.executable,
        "-S",
        "-E",
        "-c",
        "import sys; from trackhub.cli.main import main; sys.exit(main())",
        "ls",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "has overwritten" in done.stderr
