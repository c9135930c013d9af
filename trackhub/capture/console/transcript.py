"""From what is written to stdout and stderr, to the text that attempts keep."""

import os
from collections.abc import Iterable, Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

from trackhub.capture.console.screen import Screen
from trackhub.journal.console import LAST_PIECES, PIECE_BYTES, ConsoleLog
from trackhub.support import supervisor
from trackhub.support.secrets import Masker

LOOK_BACKS = (200, 10_000)
"""So many characters are masked again with what follows them: the few if that is enough, as it is not in a key."""
KEPT_END = (LAST_PIECES - 1) * PIECE_BYTES


class Transcript:
    """Folds and masks the two streams, and gives the text to each of `logs`. One thread uses it at a time.

    Lines stand in the order in which they were finished.
    """

    def __init__(self) -> None:
        self.logs: list[ConsoleLog] = []
        self._secrets: dict[str, Any] = {}
        self._screens = Screen(), Screen()
        self._unsettled = ""
        """Finished text that is not masked for good, since a secret may go on in what follows."""
        self._rest = ""
        """That and the screens' drafts, as the logs have them for now."""
        self._environment: dict[str, str] = {}
        self._masker = Masker()

    def learn_secrets(self, settings: Mapping[str, Any]) -> None:
        """Mask the secrets in these settings too, besides those of the environment."""
        self._secrets |= settings
        self._masker = Masker(settings=self._environment | self._secrets)
        supervisor.report({"secrets": dict(os.environ) | self._environment | self._secrets})

    def write(self, writes: Iterable[tuple[int, str]], *, settles: bool = False) -> None:
        """Take in texts, each with the number of its stream. With `settles`, no finished line is held back."""
        self._follow_environment()
        finished = [self._unsettled]
        for number, texts in groupby(writes, itemgetter(0)):
            finished.append(self._screens[1 - number].take(all_finished=True))
            self._screens[number].write("".join(map(itemgetter(1), texts)))
        finished += [screen.take(all_finished=settles) for screen in self._screens]
        text = self._without_middle("".join(finished))
        drafts = [screen.draft for screen in self._screens]
        draft = "".join(f"{self._masker.without_begun_secret(draft)}\n" for draft in drafts if draft)
        settled, self._rest = self._masked(text, draft, () if settles else LOOK_BACKS)
        for log in self.logs:
            log.add(settled, self._rest)

    def leave(self, log: ConsoleLog, ending: str) -> None:
        """Give a log the lines as they stand and a last text of its own, and nothing after that."""
        self.logs.remove(log)
        log.add(self._rest + self._masker.output(ending))

    def _follow_environment(self) -> None:
        """A script may load its tokens after it has made its logger."""
        try:
            environment = self._environment | dict(os.environ)
        except KeyError:  # Another thread has just removed a variable.
            return
        if environment != self._environment:
            self._environment = environment
            self.learn_secrets({})

    def _without_middle(self, text: str) -> str:
        """Of a flood, give the logs the beginning and return the end. Masking what no log keeps would take long."""
        start, end = _break_after(text, PIECE_BYTES), _break_after(text, len(text) - KEPT_END - LOOK_BACKS[-1])
        if end - start < PIECE_BYTES:
            return text
        beginning, size = self._masker.output(text[:start]), len(text[start:end].encode(errors="backslashreplace"))
        for log in self.logs:
            log.add(beginning)
            log.skip(size)
        return text[end:]

    def _masked(self, text: str, draft: str, look_backs: Iterable[int]) -> tuple[str, str]:
        """Return the start of `text` that no secret reaches out of, and the rest with the draft, both masked."""
        mask = self._masker.output
        whole = mask(text + draft)
        for look_back in look_backs:
            limit = max(len(text) - look_back, 0)
            cut = text.rfind("\n", max(limit - look_back, 0), limit) + 1 or limit
            rest = mask(text[cut:] + draft) if cut else whole
            if whole.endswith(rest):
                self._unsettled = text[cut:]
                return whole.removesuffix(rest), rest
        self._unsettled = ""
        return whole.removesuffix(mask(draft)), mask(draft)


def _break_after(text: str, index: int) -> int:
    """Return a place near `index` at which a cut is unlikely to halve a secret."""
    index = max(index, 0)
    limit = index + LOOK_BACKS[-1]
    return text.find("\n", index, limit) + 1 or text.find(" ", index, limit) + 1 or index
