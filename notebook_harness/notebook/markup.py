"""HTML and Markdown from text that must stay text.

An untrusted JupyterLab strips style sheets and scripts, so everything here reads well without them.
"""

import html
import re
import string
from collections.abc import Iterable, Sequence
from urllib.parse import quote, urlsplit

from notebook_harness.errors import UsageError
from notebook_harness.files import shipped

_FOLD_LINES, _FOLD_CHARACTERS = 30, 4000
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>&$#|~{}]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= )", re.MULTILINE)
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;", "$": "<span>&#36;</span>"}
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r(?=\n)")
#: Control characters, those that reverse the text after them, and what isn't Unicode at all.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class Html(str):
    """Markup that we built, which is not escaped again."""


def printable(text: str) -> str:
    """A terminal's colours are dropped, and any other character that can't be shown is spelt as in Python."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], _TERMINAL_CODES.sub("", text).replace("\r", "\n"))


def escape(value: object) -> Html:
    return value if isinstance(value, Html) else Html(html.escape(printable(str(value))))


def markdown(text: object) -> str:
    """Markdown that renders as exactly this text."""
    plain = "\n".join(line.strip() for line in printable(str(text)).splitlines())
    return _MARKDOWN_SIGNS.sub(lambda found: _ENTITIES.get(found[0], f"&#{ord(found[0])};"), plain)


def join(parts: Iterable[object], between: str = "") -> Html:
    return Html(between.join(map(escape, parts)))


def tag(name: str, *content: object, **attributes: str) -> Html:
    listed = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{listed}>{join(content)}</{name}>")


def page(title: str, body: str, style: str = "") -> str:
    """A whole page, which loads nothing from the network. `body` is HTML."""
    shell = string.Template((shipped("templates") / "page.html").read_text(encoding="utf-8"))
    return shell.substitute(title=escape(title), body=printable(body), style=style)


def link(target: str, text: object) -> Html:
    if urlsplit(target.strip()).scheme not in ("", "http", "https", "mailto"):
        raise UsageError(f"a link must be a relative path, or an http, https or mailto address; got {target!r}")
    return tag("a", text, href=quote(target, safe="/:#?=&%@+,;"))


def folded(summary: object, content: Html) -> Html:
    return tag("details", tag("summary", summary), content)


def is_long(text: str) -> bool:
    return text.count("\n") > _FOLD_LINES or len(text) > _FOLD_CHARACTERS


def preformatted(text: str) -> Html:
    """Long text shows its start, and folds the rest."""
    if not is_long(text):
        return tag("pre", text)
    start = "".join(text.splitlines(keepends=True)[: _FOLD_LINES // 2])[: _FOLD_CHARACTERS // 2]
    rest = text[len(start) :]
    return join([tag("pre", start), folded(f"{len(rest.splitlines()):,} more line(s)", tag("pre", rest))])


def table(columns: Sequence[object], rows: Iterable[Sequence[object]], caption: str = "") -> Html:
    left = "text-align: left"
    head = tag("thead", tag("tr", *(tag("th", column, style=left) for column in columns))) if columns else ""
    body = tag("tbody", *(tag("tr", *(tag("td", cell, style=left) for cell in row)) for row in rows))
    return join([tag("p", tag("b", caption)) if caption else "", tag("table", head, body)])


def bullets(items: Iterable[object]) -> Html:
    return tag("ul", *(tag("li", item) for item in items))
