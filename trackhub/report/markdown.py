"""Markdown as HTML that holds no script, loads nothing, and has none of the text's own tags."""

import html
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://"))


def _image_as_text(renderer: object, tokens: Sequence[Token], index: int, *unused: object) -> str:
    image = tokens[index]
    return html.escape(f"[image: {image.content or image.attrs['src']}]")


_PARSER = _Parser("js-default", {"html": False})
_PARSER.add_render_rule("image", _image_as_text)


def markdown_html(text: str) -> str:
    """Return the HTML of CommonMark with tables. An image is only named, and only web addresses become links."""
    return str(_PARSER.render(text))
