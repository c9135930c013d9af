"""Resolved options together with how and where they were written. This is what the package itself works with."""

import re
from dataclasses import dataclass
from typing import Any, Self

from trackhub.options import dialect, references, trees
from trackhub.options.errors import OptionsError, Sources
from trackhub.options.limits import Budget
from trackhub.options.trees import Tree
from trackhub.support.secrets import MASK, Masker

_REFERENCE = re.compile(r"\$\{(?P<target>oc\.env:\w+|[\w.]+)(?P<default>,[^${}]*)?\}")


@dataclass(frozen=True)
class Document:
    """A tree of options, or one section of it. Nobody changes its trees: an edit makes a new document."""

    values: Tree
    written: Tree
    """The values before their references were resolved."""
    sources: Sources
    section: str = ""
    """The dotted key of this document in the whole."""

    @classmethod
    def resolve(cls, written: Any, sources: Sources) -> Self:
        """Return the document for a mapping of options as they are written."""
        tree = Budget(sources).copy(written)
        return cls(references.resolve(tree, sources), tree, sources)

    def get(self, key: str) -> Any:
        """Return the value or section at a dotted key, or None. It is not a copy."""
        return trees.get(self.values, key)

    def subsection(self, name: Any) -> "Document":
        """Return a section directly inside this one. Its references, which may lead out of it, stay resolved."""
        values = self.values[name]
        return Document(values, references.escape(values), self.sources, trees.dotted(self.section, name))

    def mistake(self, key: str, problem: str) -> OptionsError:
        """Return the error to raise for a problem with a dotted key. It names the key's file and line, or flag."""
        return self.sources.mistake(trees.dotted(self.section, key), problem)

    def masker(self) -> Masker:
        """Return a masker that also finds these options' secrets where a reference has copied them."""
        return Masker(settings=self.values)

    def without_secrets(self) -> Tree:
        """Return the values to save. A secret is left as the reference that it came from, or else is masked."""
        tree: Tree = _without_secrets(self.values, self.written, "", self.masker())
        return tree

    def to_yaml(self) -> bytes:
        """Return the content of one file that loads to these options, but for their secrets."""
        return dialect.dump(self.without_secrets())


def _without_secrets(value: Any, written: Any, key: str, masker: Masker) -> Any:
    if isinstance(value, dict):
        section = written if isinstance(written, dict) else {}
        return {
            name: _without_secrets(item, section.get(name), trees.dotted(key, name), masker)
            for name, item in value.items()
        }
    masked = masker.value(value, key)
    if masked != value and _has_secrets_only_by_reference(written, key, masker):
        # A reference's default is dropped, since it may be the secret.
        return trees.map_text(lambda text, _: _REFERENCE.sub(r"${\g<target>}", text), written)
    return references.escape(masked)


def _has_secrets_only_by_reference(written: Any, key: str, masker: Masker) -> bool:
    outline = trees.map_text(lambda text, _: _REFERENCE.sub(MASK, text), written)
    has_only_simple_references = outline != written and "${" not in str(outline)
    return has_only_simple_references and bool(masker.value(outline, key) == outline)
