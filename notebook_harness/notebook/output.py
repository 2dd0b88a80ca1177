"""`nh.NotebookOutput`: the log that reports are written with."""

from __future__ import annotations

import base64
import html
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

from notebook_harness.errors import UsageError, unknown
from notebook_harness.files import safe_stem, write_atomically
from notebook_harness.notebook import markup
from notebook_harness.notebook.markup import Html, tag
from notebook_harness.notebook.recognising import check_replaceable
from notebook_harness.notebook.recording import record

T = TypeVar("T")
Bundle = dict[str, Any]
REPORT_VARIABLE = "NOTEBOOK_HARNESS_REPORT"


@dataclass
class _Entry:
    """One cell: Markdown if it has `markdown`, else code with outputs."""

    markdown: str = ""
    source: str = ""
    outputs: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class _Attachment:
    """Saved beside the notebook, so its link depends on the notebook's name."""

    name: str
    text: str
    content: bytes | NotebookOutput

    def address(self, notebook: Path) -> str:
        return f"{notebook.stem}_files/{self.name}" + notebook.suffix * isinstance(self.content, NotebookOutput)

    def write(self, notebook: Path) -> None:
        path = notebook.parent / self.address(notebook)
        self.content.save(path) if isinstance(self.content, NotebookOutput) else write_atomically(path, self.content)

    def link(self, notebook: Path) -> Html:
        return tag("p", markup.link(quote(self.address(notebook)), self.text))


class NotebookOutput:
    """Inside Jupyter it displays as it goes. Anywhere, `save` writes a notebook or an offline page.

    As a context manager it saves to `path` on the way out, even after an exception.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, title: str = "", display: bool | None = None
    ) -> None:
        self.path = Path(path) if path else None
        self.title = title or (self.path.stem if self.path else "notebook")
        self.display = in_jupyter() if display is None else display
        #: Whether the saved notebook gets a table of contents.
        self.contents = True
        #: The outputs that a running notebook shows, or would have shown.
        self.displayed: list[dict[str, Any]] = []
        self._entries: list[_Entry | _Attachment] = []
        self._headings: list[tuple[int, str, str]] = []
        self._anchors: set[str] = set()
        self._file_names: set[str] = set()

    def __enter__(self) -> Self:
        if self.path:
            check_replaceable(self.path)
        return self

    def __exit__(self, *_: object) -> None:
        if self.path:
            self.save()

    def h1(self, text: str) -> None:
        self._heading(1, text)

    def h2(self, text: str, anchor: str = "") -> None:
        self._heading(2, text, anchor)

    def h3(self, text: str) -> None:
        self._heading(3, text)

    def p(self, text: object) -> None:
        """A paragraph of plain text."""
        self._entries.append(_Entry(markup.markdown(text)))
        self._show({"text/html": tag("p", text), "text/plain": str(text)})

    def out(self, text: object) -> None:
        """Preformatted text. A long one is folded."""
        self.bundle(_text_bundle(str(text)))

    def bundle(self, data: Bundle) -> None:
        """An output as Jupyter takes it: content by MIME type."""
        self._entries.append(_Entry(outputs=[_display_data(data)]))
        self._show(data)

    def eval(self, function: Callable[[], T]) -> T:
        """Calls `function`, and logs its source, printed output, result and time.

        An exception is logged, then raised again.
        """
        call = record(function)
        outputs: list[dict[str, Any]] = []
        if markup.is_long(call.printed):
            outputs.append(_display_data(_text_bundle(call.printed)))
        elif call.printed:
            outputs.append({"output_type": "stream", "name": "stdout", "text": call.printed})
        if call.result is not None:
            outputs.append(_display_data(_result_bundle(call.result)))
        if call.error is not None:
            described = {"ename": type(call.error).__name__, "evalue": str(call.error), "traceback": call.traceback}
            outputs.append({"output_type": "error", **described})
        took = f"{'Raised' if call.error else 'Returned'} after {call.seconds:.3g} s"
        outputs.append(_display_data({"text/html": tag("p", tag("small", took)), "text/plain": took}))
        self._entries.append(_Entry(source=call.source, outputs=outputs))
        self._show(_text_bundle(call.source))
        for output in outputs:
            self._show(output.get("data") or _text_bundle(output.get("text") or "\n".join(call.traceback)))
        if call.error is not None:
            raise call.error
        return call.result

    def run(self, function: Callable[[], object]) -> None:
        """`eval`, for a function that is called for its effects."""
        self.eval(function)

    def table(self, rows: Any, columns: Sequence[object] = (), caption: str = "") -> None:
        """From a DataFrame, a dictionary of columns, or rows that are sequences or dictionaries."""
        if hasattr(rows, "itertuples"):
            frame = rows if type(rows.index).__name__ == "RangeIndex" else rows.reset_index()
            rows, columns = frame.itertuples(index=False), columns or list(frame.columns)
        elif isinstance(rows, Mapping):
            rows, columns = zip(*rows.values(), strict=True), columns or list(rows)
        listed = list(rows)
        if listed and isinstance(listed[0], Mapping):
            columns = columns or list(dict.fromkeys(key for row in listed for key in row))
            listed = [[row.get(column, "") for column in columns] for row in listed]
        text = "\n".join("\t".join(map(_plain, row)) for row in ([caption], columns, *listed) if any(map(str, row)))
        self.bundle({"text/html": markup.table(columns, listed, caption), "text/plain": text})

    def figure(self, figure: Any, caption: str = "") -> None:
        """A matplotlib figure, or axes of one."""
        self.bundle({"image/png": encoded_png(figure), "text/plain": caption or "figure"})
        if caption:
            self.bundle({"text/html": tag("p", tag("small", caption)), "text/plain": caption})

    def link(self, target: str | os.PathLike[str], text: str = "") -> None:
        built = tag("p", markup.link(os.fspath(target), text or os.fspath(target)))
        self.bundle({"text/html": built, "text/plain": f"{text} {os.fspath(target)}".strip()})

    def file(self, content: bytes | str | os.PathLike[str], name: str = "", caption: str = "") -> None:
        """Attaches bytes, text, or the file at a `Path`. It is saved in `NAME_files/` beside the notebook."""
        if isinstance(content, os.PathLike):
            name, content = name or Path(content).name, Path(content).read_bytes()
        if not name:
            raise UsageError(
                'file needs a name for its content, as in file(text, "notes.txt"); pass a Path to attach a file'
            )
        data = content.encode() if isinstance(content, str) else content
        self._attach(_Attachment(safe_stem(name, self._file_names), caption or name, data))

    def subreport(self, name: str, write: Callable[[NotebookOutput], object] | None = None) -> NotebookOutput:
        """A linked notebook of its own, which is saved whenever this one is."""
        child = NotebookOutput(title=name, display=False)
        try:
            if write:
                write(child)
        finally:
            self._attach(_Attachment(safe_stem(name, self._file_names), name, child))
        return child

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """As `.ipynb` or `.html`."""
        from notebook_harness.notebook import export

        if not (target := Path(path) if path else self.path):
            raise UsageError("save needs a path, since this NotebookOutput was made without one")
        if target.suffix not in (".ipynb", ".html"):
            raise unknown("notebook format", target.suffix, (".ipynb", ".html"))
        check_replaceable(target)
        for entry in self._entries:
            if isinstance(entry, _Attachment):
                entry.write(target)
        notebook = self.to_notebook(target)
        write_atomically(
            target, export.to_html(notebook, self.title) if target.suffix == ".html" else export.to_text(notebook)
        )
        return target

    def to_notebook(self, path: Path | None = None) -> Any:
        """An `nbformat` notebook."""
        from notebook_harness.notebook import export

        home = path or self._home()
        entries = [_Entry(entry.link(home)) if isinstance(entry, _Attachment) else entry for entry in self._entries]
        if self.contents and len(self._headings) > 1:
            entries.insert(int(entries[0].markdown.startswith("# ")), _Entry(_contents(self._headings)))
        return export.assemble((entry.markdown, entry.source, entry.outputs) for entry in entries)

    def _home(self) -> Path:
        return self.path or report_path() or Path(f"{safe_stem(self.title)}.ipynb")

    def _heading(self, level: int, text: str, anchor: str = "") -> None:
        line = " ".join(str(text).split())
        anchor = safe_stem(anchor or line.lower(), self._anchors)
        self._headings.append((level, line, anchor))
        self._entries.append(_Entry(f"{'#' * level} {markup.markdown(line)} {tag('a', id=anchor)}"))
        self._show({"text/html": tag(f"h{level}", line, id=anchor), "text/plain": line})

    def _attach(self, attachment: _Attachment) -> None:
        self._entries.append(attachment)
        if self.display:
            attachment.write(self._home())
            self._show({"text/html": attachment.link(self._home()), "text/plain": attachment.address(self._home())})

    def _show(self, data: Bundle) -> None:
        self.displayed.append(_display_data(data))
        if self.display:
            from IPython.display import display

            display(data, metadata=_metadata(data), raw=True)


def report_path() -> Path | None:
    """Where the notebook that a notebook-harness command is running counts as saved. Files beside it are kept."""
    return Path(path) if (path := os.environ.get(REPORT_VARIABLE)) else None


def in_jupyter() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _contents(headings: Iterable[tuple[int, str, str]]) -> str:
    lines = ["**Contents**", ""]
    open_levels: list[int] = []
    for level, text, anchor in headings:
        open_levels = [*(outer for outer in open_levels if outer < level), level]
        lines.append(f"{'    ' * (len(open_levels) - 1)}- [{markup.markdown(text)}](#{quote(anchor)})")
    return "\n".join(lines)


def _display_data(data: Bundle) -> dict[str, Any]:
    return {"output_type": "display_data", "data": data, "metadata": _metadata(data)}


def _metadata(data: Bundle) -> dict[str, Any]:
    return {"image/png": {"alt": data.get("text/plain", "")}} if "image/png" in data else {}


def _text_bundle(text: str) -> Bundle:
    return {"text/html": markup.preformatted(text), "text/plain": text}


def _plain(cell: object) -> str:
    return html.unescape(re.sub(r"<[^>]*>", "", cell)) if isinstance(cell, Html) else str(cell)


def encoded_png(figure: Any) -> str:
    content = io.BytesIO()
    figure.figure.savefig(content, format="png")
    return base64.b64encode(content.getvalue()).decode()


def _result_bundle(result: Any) -> Bundle:
    if hasattr(result, "savefig") and not isinstance(result, type):
        return {"image/png": encoded_png(result), "text/plain": repr(result)}
    from IPython.core.formatters import DisplayFormatter

    rich, _ = DisplayFormatter().format(result)
    rich = {
        kind: base64.b64encode(value).decode() if isinstance(value, bytes) else value for kind, value in rich.items()
    }
    return {**_text_bundle(rich.get("text/plain", "")), **rich}
