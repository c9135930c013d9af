"""`wandb.Artifact`."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self

from trackhub.compat.takeover import current_run
from trackhub.compat.wandb import errors
from trackhub.compat.wandb.data_types import Table, as_ours, is_real
from trackhub.compat.wandb.files import files_of
from trackhub.loggers.hub import HubLogger
from trackhub.support.paths import StrPath, user_path
from trackhub.support.secrets import Masker


class Artifact:
    """A named folder that is put together file by file. Each file is copied when it is added."""

    def __init__(
        self,
        name: str,
        type: str,
        description: str | None = None,
        metadata: dict[str, Any] | None = None,
        **storage_options: Any,
    ) -> None:
        self.name = name
        """What the artifact is logged as."""
        self.type = type
        """Its kind in W&B, such as "model" or "dataset"."""
        self.description = description
        """A text that W&B shows with it."""
        self.metadata = metadata or {}
        """Facts about it, which are also logged as the params `artifacts.<name>.<key>`."""
        self._references: list[tuple[str, str | None]] = []
        self._staging = tempfile.TemporaryDirectory(prefix="trackhub-artifact-")
        self._folder = Path(self._staging.name)

    def add_file(self, local_path: StrPath, name: str | None = None, **storage_options: Any) -> None:
        """Add a file."""
        source = user_path(local_path, "local_path")
        shutil.copyfile(source, self._place_for(name or source.name))

    def add_dir(self, local_path: StrPath, name: str | None = None, **storage_options: Any) -> None:
        """Add what a folder holds."""
        shutil.copytree(user_path(local_path, "local_path"), self._place_for(name or "."), dirs_exist_ok=True)

    @contextmanager
    def new_file(self, name: str, mode: str = "x", encoding: str | None = None) -> Iterator[IO[Any]]:
        """Open a new file in the artifact."""
        with self._place_for(name).open(mode, encoding=encoding) as file:
            yield file

    def add(self, obj: Any, name: str, overwrite: bool = False) -> None:
        """Add a table, an image or other media, as a file whose name begins with `name`."""
        path, media = getattr(obj, "_path", None), as_ours(obj)
        if isinstance(media, Table):
            content = json.dumps({"columns": media.columns, "data": media.data}, default=_plain_cell)
            self._place_for(f"{name}.table.json").write_text(Masker().text(content))
        elif hasattr(media, "image"):
            media.image.save(self._place_for(f"{name}.png"))
        elif files := files_of(path) if is_real(obj) and path else getattr(media, "_files", None):
            for file, data in files.items():
                self._place_for(f"{name}.{file.partition('.')[2]}").write_bytes(data)
        else:
            raise TypeError(f"wandb.Artifact.add cannot keep a {type(obj).__name__}: save it, and use add_file")

    def __setitem__(self, name: str, obj: Any) -> None:
        self.add(obj, name)

    def add_reference(self, uri: str, name: str | None = None, **storage_options: Any) -> None:
        """Note where something is kept. The address is logged as the param `artifacts.<name>.references`."""
        self._references.append((str(uri), name))

    def save(self, project: str | None = None, settings: Any = None) -> None:
        """Log the artifact to the current run."""
        if current_run() is None:
            raise errors.UsageError("wandb.Artifact.save needs a run: call wandb.init() first")
        current_run().log_artifact(self)

    def wait(self, timeout: float | None = None) -> Self:
        """Return at once: a logged artifact is safe in the run folder."""
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"wandb.Artifact.{name} is not supported by trackhub's drop-in")

    @classmethod
    def _from_real(cls, real: Any) -> Self:
        artifact = cls(real.name, real.type, real.description, dict(real.metadata))
        for name, entry in real.manifest.entries.items():
            if entry.local_path:
                artifact.add_file(entry.local_path, name)
            else:
                artifact.add_reference(entry.ref, name)
        return artifact

    def _log_to(self, logger: HubLogger, step: int) -> None:
        facts = self.metadata | ({"references": [uri for uri, _ in self._references]} if self._references else {})
        if facts:
            logger.log_params({"artifacts": {self.name: facts}})
        if any(self._folder.iterdir()):
            logger.log_artifact(self._folder, name=self.name, step=step)

    def _as_real(self) -> Any:
        """Return the real package's artifact with the same content."""
        import wandb

        masker = Masker()
        real = wandb.Artifact(self.name, self.type, masker.value(self.description), masker.value(self.metadata))
        real.add_dir(str(self._folder))
        for uri, name in self._references:
            real.add_reference(uri, name)
        return real

    def _place_for(self, name: str) -> Path:
        path = Path(os.path.normpath(self._folder / name))
        if not path.is_relative_to(self._folder):
            raise ValueError(f"the name {name!r} leads out of the artifact")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _plain_cell(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else f"<{type(cell).__name__}>"
