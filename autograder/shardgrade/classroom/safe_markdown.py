"""Rendering a student's Markdown as harmless HTML. Formgrader does not sanitize Markdown."""

import re
from html import escape
from urllib.parse import quote, unquote

from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

from shardgrade.submission import Images

_WEB = re.compile(r"(https?://|mailto:|#)", re.IGNORECASE)
_INLINE_IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[\w+/=]*")
_ACTIVE_TEX = re.compile(r"\\(?=href|require|unicode|style|class|cssId|mmlToken|bbox)")


class _Renderer(IPythonRenderer):
    def __init__(self, images: Images) -> None:
        super().__init__(escape=True)
        self.images = {
            name: f"data:{kind};base64,{data}"
            for name, forms in images.items()
            for kind, data in forms.items()
        }
        self.unused = dict(self.images)

    def block_html(self, html: str) -> str:
        return f"<p>{escape(html)}</p>"

    def inline_html(self, html: str) -> str:
        return escape(html)

    def link(self, text: str, url: str, title: str | None = None) -> str:
        address = escape(url)
        return f'<a href="{address}">{text}</a>' if _WEB.match(url) else f"{text} ({address})"

    def image(self, text: str, url: str, title: str | None = None) -> str:
        name = unquote(url.removeprefix("attachment:"))
        self.unused.pop(name, None)
        source = self.images.get(name, url)
        if _INLINE_IMAGE.fullmatch(source):
            return f'<img src="{source}" alt="A pasted image" style="max-width:100%">'
        return self.link(f"[an image that is not in the notebook] {text}", url[:200])


def as_html(markdown: str, images: Images) -> str:
    """Return the HTML on one line, so that rendering it as Markdown again leaves it unchanged."""
    renderer = _Renderer(images)
    try:
        html = MarkdownWithMath(renderer=renderer).render(markdown)
    except (RecursionError, ValueError):
        html = f"<pre>{escape(markdown)}</pre>"
    html += "".join(renderer.image("", quote(name)) for name in list(renderer.unused))
    html = _ACTIVE_TEX.sub("\\\\\u200b", html).replace("\r", "").replace("\n", "&#10;")
    return f"<div>{html}</div>"
