"""What keeping the console adds to a `print`, counting the background work until all is on disk."""

import sys
import time
from contextlib import redirect_stdout


def prints(buffering, count=100_000, samples=5):
    """Return pairs of the seconds that a print takes, without the console and with it."""
    from trackhub import HubLogger, read_run

    def seconds(console):
        with open("output.txt", "w", buffering) as output, redirect_stdout(output):
            logger = HubLogger(console=console, provenance=False)
            started = time.perf_counter()
            for step in range(count):
                print(f"epoch 3, step {step}: loss {1 / (step + 1):.4f}, accuracy 0.9132")
            logger.flush()
            elapsed = time.perf_counter() - started
            logger.close()
        if console and f"step {count - 1}:" not in read_run(logger.run_dir).console:
            sys.exit("the run lacks its last line")
        return elapsed / count

    return [(seconds(False), seconds(True)) for _ in range(samples)]
