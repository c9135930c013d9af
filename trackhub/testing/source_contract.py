"""What every source must do, as a pytest suite."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from trackhub.importing.importer import import_runs
from trackhub.importing.run_import import ImportedRun
from trackhub.runs.loading import read_run
from trackhub.sources.base import Source

CUTS = 4


class SourceContract:
    """The tests that a source must pass. Subclass it as `Test...`, and give it `source` and `write`."""

    source: type[Source]
    """The class to test."""

    def write(self, folder: Path, steps: Sequence[int]) -> None:
        """Log the curve `loss`, with the value `step / 4` at each step, in your format below `folder`.

        A second call with the same folder goes on with the same run.
        """
        raise NotImplementedError

    def _import(self, tmp_path: Path) -> ImportedRun:
        (result,) = import_runs(tmp_path / "source", into=tmp_path / "imported", source=self.source())
        assert result.error is None
        return result

    def test_a_folder_of_other_files_has_no_run(self, tmp_path: Path) -> None:
        (tmp_path / "notes.txt").write_text("nothing to import")
        assert list(self.source().find(str(tmp_path))) == []
        assert list(self.source().find("s3://bucket/runs")) == []

    def test_a_run_arrives_and_the_source_is_unchanged(self, tmp_path: Path) -> None:
        self.write(tmp_path / "source" / "deep" / "below", range(1, 6))
        before = _contents(tmp_path / "source")
        assert _losses(self._import(tmp_path)) == _expected(5)
        assert _contents(tmp_path / "source") == before

    def test_importing_again_adds_only_what_is_new(self, tmp_path: Path) -> None:
        self.write(tmp_path / "source", range(1, 4))
        first = self._import(tmp_path)
        journal = _contents(tmp_path / "imported")
        assert not self._import(tmp_path).added
        assert _contents(tmp_path / "imported") == journal
        self.write(tmp_path / "source", range(4, 7))
        second = self._import(tmp_path)
        assert (second.path, _losses(second)) == (first.path, _expected(6))

    def test_a_cut_file_gives_no_wrong_value_and_raises_nothing(self, tmp_path: Path) -> None:
        self.write(tmp_path / "whole", range(1, 41))
        largest = max(_contents(tmp_path / "whole").items(), key=lambda item: len(item[1]))
        for cut in range(1, CUTS):
            copy = shutil.copytree(tmp_path / "whole", tmp_path / f"cut_{cut}", symlinks=True)
            (copy / largest[0]).write_bytes(largest[1][: len(largest[1]) * cut // CUTS])
            self.write(copy / "another", range(1, 3))
            results = import_runs(copy, into=tmp_path / f"imported_{cut}", source=self.source())
            curves = [_losses(result) for result in results if result.path]
            assert _expected(2) in curves
            assert all(curve == _expected(len(curve)) for curve in curves)


def _contents(folder: Path) -> dict[Path, bytes]:
    files = (path for path in folder.rglob("*") if path.is_file() and ".trackhub-cache" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in files}


def _losses(result: ImportedRun) -> list[tuple[int, float]]:
    assert result.path is not None
    series = read_run(result.path, superseded=True).scalars.get("loss")
    return [] if series is None else list(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def _expected(count: int) -> list[tuple[int, float]]:
    return [(step, step / 4) for step in range(1, count + 1)]
