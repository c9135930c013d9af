"""The program that `View` runs as its child process. Its arguments: a run folder, the output, and panels as JSON."""

import json
import sys

from trackhub.report.page import write_report

if __name__ == "__main__":
    run_dir, output, panels = sys.argv[1:]
    write_report(run_dir, output, views=json.loads(panels))
