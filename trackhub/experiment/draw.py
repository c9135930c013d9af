"""The program that `View` runs as its child process. It prints the seconds of processor time that it took.

Its arguments: the seconds between an open page's reloads, a run folder, the output, and panels as JSON.
"""

import json
import sys
import time

from trackhub.analysis.output import replace_file
from trackhub.analysis.runs import folders_at, read_overviews
from trackhub.report.page import PageOptions, render_page
from trackhub.support.notices import tell

if __name__ == "__main__":
    seconds, run_dir, output, panels = sys.argv[1:]
    options = PageOptions(views=json.loads(panels), reload_seconds=float(seconds))
    replace_file(output, [render_page(read_overviews(folders_at(run_dir), tell), options)])
    print(time.process_time())
