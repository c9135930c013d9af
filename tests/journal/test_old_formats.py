"""Random journals of format 2, each with what the last release of that format showed for it."""

import json
import shutil
from pathlib import Path

from tests.quiet import ROOT
from trackhub import read_run

HISTORIES = (ROOT / "tests/samples/format-2/histories.jsonl").read_text().splitlines()


def curves_in(run):
    return {key: series.values.tolist() for key, series in run.scalars.items()}


def shown():
    run = read_run("run")
    texts = [text.text for text in run.texts.get("t", [])]
    facts = {"status": run.status, "end_time": run.end_time, "summary": run.summary, "texts": texts}
    return facts | {"curves": curves_in(run), "ever": curves_in(read_run("run", superseded=True))}


def test_each_reads_as_it_did():
    for history in map(json.loads, HISTORIES):
        shutil.rmtree("run", ignore_errors=True)
        Path("run/journal").mkdir(parents=True)
        manifest = {"format": 2, "id": "a" * 32, "name": "run", "created": 1, "backends": []}
        Path("run/run.json").write_text(json.dumps(manifest))
        for number, records in enumerate(history["segments"], 1):
            Path(f"run/journal/{number:04d}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
        assert shown() == history["shown"]
        assert shown() == history["shown"], "from the cache"
