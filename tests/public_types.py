"""Part of `make lint`: a user's script type-checks, and sees a type for every public name."""

import importlib
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.quiet import ROOT
from tests.test_docs import samples_in
from tests.test_public_api import MODULES


def main():
    lines = [f"import {name}" for name in MODULES]
    names = [f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__]
    lines += [f"reveal_type({name})" for name in names]
    with TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text("\n".join([*lines, *samples_in(ROOT / "README.md")]))
        # In the root, mypy has the package's settings, and its cache spares analysing torch again.
        result = subprocess.run([sys.executable, "-m", "mypy", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, [result.stderr, *(line for line in result.stdout.splitlines() if "error" in line)]
    revealed = re.findall(r'Revealed type is "(.*)"', result.stdout)
    untyped = [name for name, type_ in zip(names, revealed, strict=True) if type_ == "Any"]
    assert not untyped, f"mypy sees no type for {untyped}"
    print(f"mypy sees the types of all {len(names)} public names")


if __name__ == "__main__":
    main()
