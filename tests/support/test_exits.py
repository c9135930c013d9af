import pytest

from tests.helpers import run_script

PRELUDE = """
import atexit, contextlib, pickle, sys, threading
from sys import exit as early_exit
from trackhub.support import exits

def main(code=None):
    exits.watch_exit()
    atexit.register(lambda: print(repr(exits.uncaught_error())))
    return code
"""


@pytest.mark.parametrize(
    ("script", "code", "seen"),
    [
        ("main()", 0, "None"),
        ("sys.exit(main())", 0, "None"),
        ("sys.exit(main(0))", 0, "None"),
        ("sys.exit(main(3))", 3, "SystemExit(3)"),
        ("main(); early_exit('no data')", 1, "SystemExit('no data')"),
        ("main(); raise SystemExit(2)", 2, "SystemExit(2)"),
        ("main(); raise KeyError(1)", 1, "KeyError(1)"),
        ("main()\ntry: sys.exit(4)\nexcept SystemExit as error: assert error.code == 4", 0, "None"),
        ("main(); threading.Thread(target=sys.exit, args=[4]).start()", 0, "None"),
        ("main(); assert pickle.loads(pickle.dumps(sys.exit)) is sys.exit is early_exit", 0, "None"),
    ],
)
def test_only_what_ends_the_program_is_seen_and_the_exit_code_stays(script, code, seen):
    result = run_script(PRELUDE + script)
    assert (result.returncode, result.stdout.strip()) == (code, seen), result.stderr
