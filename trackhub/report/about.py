"""What the page says of a run besides its points: its labels, final values, commit and error."""

import json
from typing import Any

from trackhub.analysis.runs import clipped
from trackhub.journal.run import Run

LONGEST_FACT = 2000


def describe_run(run: Run) -> dict[str, Any]:
    """Return a run's facts for `tables.js`.

    Pages get passed on, so this takes nothing from the provenance but the commit, and leaves out the traceback's paths.
    """
    facts = {
        "Project": run.project,
        "Group": run.group,
        "Tags": ", ".join(run.tags),
        "Notes": run.notes,
        "Commit": _commit(run),
        "Error": run.error and f"{run.error.type}: {run.error.message}",
    }
    return {
        "facts": [(name, clipped(text, LONGEST_FACT)) for name, text in facts.items() if text],
        # As text, since JSON has no NaN or infinity.
        "summary": [(key, json.dumps(value)) for key, value in run.summary.items()],
        "guessed": run.status_is_guess,
    }


def _commit(run: Run) -> str | None:
    git = run.provenance[-1].get("git") if run.provenance else None
    if not isinstance(git, dict) or not git.get("commit"):
        return None
    return f"{git['commit']}, with uncommitted changes" if git.get("dirty") else str(git["commit"])
