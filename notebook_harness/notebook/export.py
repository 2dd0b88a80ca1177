"""Notebooks to and from text, and to HTML that loads nothing from the network."""

from collections.abc import Iterable
from typing import Any

import nbformat
from nbformat import NotebookNode, v4

from notebook_harness.core.summary import Summary
from notebook_harness.errors import UsageError
from notebook_harness.notebook import markup

#: Cell tags: the page shows only the outputs of the first kind, and nothing of the second.
OUTPUT_ONLY, NOTEBOOK_ONLY = "output-only", "notebook-only"
_RECORD_TYPES = "application/vnd.notebook-harness.report."
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def assemble(entries: Iterable[tuple[str, str, list[dict[str, Any]]]]) -> NotebookNode:
    """From (Markdown, source, outputs) triples. Outputs with no source share a cell with those before."""
    cells: list[NotebookNode] = []
    for markdown, source, outputs in entries:
        nodes = [nbformat.from_dict(output) for output in outputs]
        if not outputs:
            cells.append(v4.new_markdown_cell(markdown))
        elif source:
            cells.append(v4.new_code_cell(source, outputs=nodes))
        elif cells and OUTPUT_ONLY in cells[-1].metadata.get("tags", ()):
            cells[-1].outputs += nodes
        else:
            hidden = {"tags": [OUTPUT_ONLY], "jupyter": {"source_hidden": True}}
            cells.append(v4.new_code_cell("", outputs=nodes, metadata=hidden))
    return v4.new_notebook(cells=cells, metadata={"kernelspec": _KERNEL, "language_info": {"name": "python"}})


def filled(template: NotebookNode, parameters: dict[str, Any], outputs: list[dict[str, Any]]) -> NotebookNode:
    """A template with these parameters, and with the outputs that its last code cell gives for them."""
    first, *_, last = (cell for cell in template.cells if cell.cell_type == "code")
    first.source = "\n".join(f"{name} = {value!r}" for name, value in parameters.items())
    last.outputs = [nbformat.from_dict(output) for output in outputs]
    return template


def to_text(notebook: NotebookNode) -> str:
    return str(nbformat.writes(notebook))


def read_notebook(text: str) -> NotebookNode:
    try:
        return nbformat.reads(text, as_version=4)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError, nbformat.ValidationError) as error:
        raise UsageError(f"this is not a notebook ({str(error)[:200]})") from None


def stored_summary(notebook: NotebookNode) -> Summary | None:
    """The last results that the notebook's outputs carry, in any version of the MIME type."""
    records = [bundle[kind] for bundle, kind in _records(notebook)]
    return Summary.from_json(records[-1]) if records else None


def drop_summaries(notebook: NotebookNode) -> None:
    for bundle, kind in _records(notebook):
        del bundle[kind]


def _records(notebook: NotebookNode) -> list[tuple[dict[str, Any], str]]:
    bundles = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    return [(bundle, kind) for bundle in bundles for kind in bundle if kind.startswith(_RECORD_TYPES)]


def to_html(notebook: NotebookNode, title: str) -> str:
    from nbconvert.exporters.html import HTMLExporter
    from pygments.formatters.html import HtmlFormatter
    from traitlets.config import Config

    removal = {
        "enabled": True,
        "remove_input_tags": {OUTPUT_ONLY},
        "remove_cell_tags": {NOTEBOOK_ONLY, "injected-parameters"},
    }
    exporter = HTMLExporter(
        Config({"TagRemovePreprocessor": removal}),
        template_name="basic",
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )
    body, _ = exporter.from_notebook_node(notebook)
    return markup.page(title, body, HtmlFormatter().get_style_defs(".highlight"))
