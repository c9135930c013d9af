"""The program that `View` runs as its child process. It prints the seconds of processor time that it took.

Its arguments: the least seconds between pages, those between an open page's reloads, a run folder, the output, and
panels as JSON.
"""

import json
import sys
import time

from trackhub.analysis.output import replace_file
from trackhub.analysis.runs import folders_at, read_overviews
from trackhub.report.page import PageOptions, render_page
from trackhub.support.notices import tell

GRACE_SECONDS = 120
SLOWEST_POINTS_PER_SECOND = 50_000  # A long run's pages come further apart: the child rests, and has a low priority.

if __name__ == "__main__":
    interval, seconds, run_dir, output, panels = sys.argv[1:]
    runs = read_overviews(folders_at(run_dir), tell)
    points = sum(curve.points for run in runs.values() for curve in run.curves.values())
    stale_seconds = GRACE_SECONDS + 2 * float(interval) + points / SLOWEST_POINTS_PER_SECOND
    options = PageOptions(views=json.loads(panels), reload_seconds=float(seconds), stale_seconds=stale_seconds)
    replace_file(output, [render_page(runs, options)])
    print(time.process_time())
