"""Notebooks as HTML pages that load nothing from the network."""

import base64
import hashlib
import html
import re
import string
from collections.abc import Iterable, Mapping
from typing import Any

from notebook_harness.files import shipped
from notebook_harness.notebook import markup
from notebook_harness.notebook.badges import ON_DARK
from notebook_harness.notebook.markup import Html, join, tag

#: Cell tags: the page shows only the outputs of the first kind, and nothing of the second.
OUTPUT_ONLY, NOTEBOOK_ONLY = "output-only", "notebook-only"
#: Marks one of our own figures, whose colours a dark page may turn round. A photograph's it may not.
PLOT = "plot"
#: The only code that a page may run: it hides the rows of a grid that lack what was typed. "ok" and "failed" are
#: also the ends of words that mean otherwise, so they must be the whole of a verdict or a status.
FILTER = (
    "const rows = [...document.querySelectorAll('.grid tbody tr')], typed = this.value.trim().toLowerCase();"
    "const text = part => part.textContent.toLowerCase(), whole = ['ok', 'failed'].includes(typed);"
    "for (const row of rows) row.hidden ="
    " !(whole ? [...row.querySelectorAll('b')].map(text) : text(row)).includes(typed);"
    "this.nextElementSibling.value = typed && `${rows.filter(row => !row.hidden).length} of ${rows.length} shown`"
)
_IMAGES = ("image/svg+xml", "image/png", "image/jpeg", "image/gif")
_NAVIGATION = re.compile(r"<body>\n(?:<nav>.*?</nav>\n)?")


def page(title: str, body: str, links: Iterable[Html] = (), style: str = "") -> str:
    """`body` is HTML. `links` lead to the pages round this one."""
    shell = string.Template((shipped("templates") / "page.html").read_text(encoding="utf-8"))
    text = shell.substitute(
        title=html.escape(markup.printable(title)),
        body=markup.printable(body).replace(f' style="{markup.LEFT}"', ' class="text"'),
        style=style,
        dark="\n".join(f'b[style^="color: {old}"] {{ color: {new} !important; }}' for old, new in ON_DARK.items()),
        filter=base64.b64encode(hashlib.sha256(FILTER.encode()).digest()).decode(),
    )
    return with_links(text, links)


def with_links(text: str, links: Iterable[Html]) -> str:
    """A page of ours, with these in place of the links at its top."""
    listed = join(links, " · ")
    return _NAVIGATION.sub(lambda _: f"<body>\n{tag('nav', listed)}\n" if listed else "<body>\n", text, count=1)


def to_html(notebook: Any, title: str, links: Iterable[Html] = ()) -> str:
    parts, has_code = [], False
    for cell in notebook.cells:
        tags = set(cell.metadata.get("tags", ()))
        if tags & {NOTEBOOK_ONLY, "injected-parameters"}:
            continue
        if cell.cell_type == "markdown":
            parts.append(_from_markdown(cell.source, cell.get("attachments", {})))
        elif cell.cell_type == "code":
            if cell.source.strip() and OUTPUT_ONLY not in tags:
                parts.append(_highlighted(cell.source))
                has_code = True
            parts += map(of_output, cell.outputs)
        elif cell.metadata.get("raw_mimetype", cell.metadata.get("format", "")) in ("", "text/html"):
            parts.append(Html(cell.source))
    return page(title, "\n".join(parts), links, _code_style() if has_code else "")


def of_output(output: Mapping[str, Any]) -> Html:
    """An output of a notebook's cell, in its richest form that a page can show."""
    if output["output_type"] == "stream":
        return tag("pre", output["text"])
    if output["output_type"] == "error":
        return tag("pre", "\n".join(output["traceback"]) or f"{output['ename']}: {output['evalue']}", class_="error")
    data = output["data"]
    if "text/html" in data:
        return Html(data["text/html"])
    if "text/markdown" in data:
        return _from_markdown(data["text/markdown"], {})
    if kind := image_kind(data):
        about = {**output["metadata"], **output["metadata"].get(kind, {})}
        sizes = {side: str(about.get(side) or "") for side in ("width", "height")}
        return image(_address(data), str(about.get("alt") or data.get("text/plain", "")), PLOT in about, **sizes)
    text = data.get("text/latex") or data.get("text/plain")
    return tag("pre", text) if text else Html("")


def image_kind(data: Mapping[str, Any]) -> str:
    return next(filter(data.__contains__, _IMAGES), "")


def image(address: str, description: str, is_plot: bool, **attributes: str) -> Html:
    picture = tag("img", src=address, alt=description, class_=PLOT if is_plot else "", **attributes)
    return tag("div", picture, class_="figure")


def _address(data: Mapping[str, Any]) -> str:
    content = data[kind := image_kind(data)]
    return f"data:{kind};base64,{base64.b64encode(content.encode()).decode() if 'svg' in kind else content.strip()}"


def _from_markdown(source: str, attachments: Mapping[str, Mapping[str, Any]]) -> Html:
    import mistune

    class Renderer(mistune.HTMLRenderer):
        def image(self, text: str, url: str, title: str | None = None) -> str:
            if not image_kind(data := attachments.get(name := url.removeprefix("attachment:"), {})):
                return super().image(text, url, title)
            picture = tag(
                "img", src=_address(data), alt=markup.plain(Html(text)), class_=PLOT * (name == f"{PLOT}.png")
            )
            return tag("span", picture, class_="figure")

        def heading(self, text: str, level: int, **_: Any) -> str:
            """With the anchor that Jupyter gives it, unless it has its own."""
            anchor = "" if "<a id=" in text else markup.plain(Html(text)).replace(" ", "-")
            return tag(f"h{level}", Html(text), id=anchor)

    render = mistune.create_markdown(renderer=Renderer(escape=False), plugins=["table", "strikethrough"])
    return Html(render(source))


def _highlighted(source: str) -> Html:
    from pygments import highlight
    from pygments.formatters.html import HtmlFormatter
    from pygments.lexers.python import PythonLexer

    return Html(highlight(source, PythonLexer(), HtmlFormatter()))


def _code_style() -> str:
    from pygments.formatters.html import HtmlFormatter

    light, dark = ("\n".join(HtmlFormatter(style=s).get_token_style_defs(".highlight")) for s in ("default", "native"))
    return f"{light}\n@media screen and (prefers-color-scheme: dark) {{\n{dark}\n}}"
