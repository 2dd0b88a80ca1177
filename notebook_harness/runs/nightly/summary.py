"""The summary of a nightly run: what changed, then every layer, then the trends."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from notebook_harness.errors import UsageError
from notebook_harness.files import shipped, write_atomically
from notebook_harness.notebook import markup
from notebook_harness.notebook.markup import Html, join, tag
from notebook_harness.notebook.output import NotebookOutput
from notebook_harness.notebook.sections import badge, banner
from notebook_harness.runs.nightly import exports
from notebook_harness.runs.nightly.archive import Archive
from notebook_harness.runs.nightly.changes import Change, Kind, find_changes
from notebook_harness.runs.nightly.digest import LayerDigest, RunDigest
from notebook_harness.runs.nightly.trends import trends

_RED, _AMBER, _GREEN, _GREY = "#c62828", "#b26a00", "#2e7d32", "#757575"
_COLOURS = {Kind.FAILING: _RED, Kind.FIXED: _GREEN, Kind.NEW: _GREY, Kind.VERSIONS: _GREY}
_CHANGES_SHOWN = 25


def show_summary(folder: str, run: str | None = None) -> None:
    """Displays the summary of a run in the running notebook. `folder` is what `nightly` had for --out."""
    archive = Archive(Path(folder))
    if not (history := archive.history(run)):
        raise UsageError(f"{archive.folder.resolve()} holds no finished nightly run. Set `folder` to its --out.")
    _write(NotebookOutput(), history, find_changes(history), _reports(archive, history[-1], Path.cwd()))


def publish(archive: Archive, history: Sequence[RunDigest], changes: Sequence[Change], folder: Path) -> None:
    """Writes the views of the last of these runs into `folder`."""
    from notebook_harness.notebook import export

    now, log = history[-1], NotebookOutput(display=False)
    _write(log, history, changes, _reports(archive, now, folder))
    # No user code runs here, so a kernel would only add a way to fail. Run All gives the same outputs.
    template = export.read_notebook((shipped("templates") / "summary.ipynb").read_text(encoding="utf-8"))
    home = Path(os.path.relpath(archive.folder, folder)).as_posix()
    notebook = export.filled(template, {"folder": home, "run": now.run}, log.displayed)
    write_atomically(folder / "junit.xml", exports.junit(now))
    write_atomically(folder / "summary.md", exports.markdown_summary(now, changes, since(history)))
    write_atomically(folder / "summary.ipynb", export.to_text(notebook))
    write_atomically(folder / "index.html", export.to_html(notebook, f"Nightly run {now.number}: {now.verdict}"))


def since(history: Sequence[RunDigest]) -> str:
    return f"Changed since run {history[-2].number}" if len(history) > 1 else "New in this first run"


def _reports(archive: Archive, run: RunDigest, start: Path) -> str:
    return Path(os.path.relpath(archive.run_folder(run.run) / "layers", start)).as_posix()


def _write(log: NotebookOutput, history: Sequence[RunDigest], changes: Sequence[Change], reports: str) -> None:
    now = history[-1]

    def link(layer: LayerDigest, text: object, suffix: str = ".html") -> Html:
        return markup.link(quote(f"{reports}/{layer.stem}") + suffix, text)

    log.h1(f"Nightly run {now.number}")
    log.bundle({"text/html": banner(now.verdict, now.ok), "text/plain": now.verdict})
    log.h2(since(history), anchor="changes")
    rows = [
        (
            tag("b", change.kind, style=f"color: {_COLOURS.get(change.kind, _AMBER)}"),
            link(now.layers[change.target], change.layer, f".html#{change.check}") if change.target else change.layer,
            change.check,
            change.detail,
        )
        for change in changes
    ]
    columns, rest = ("change", "layer", "check", "detail"), rows[_CHANGES_SHOWN:]
    more = markup.folded(f"{len(rest)} more", markup.table(columns, rest)) if rest else ""
    page = join([markup.table(columns, rows[:_CHANGES_SHOWN]), more]) if rows else tag("p", "Nothing.")
    log.bundle({"text/html": page, "text/plain": "\n".join(map(str, changes)) or "Nothing."})

    new = {(change.target, change.check) for change in changes if change.kind == Kind.FAILING}
    if still := [
        (link(layer, layer.name, f".html#{name}"), name, badge(check.status), check.headline)
        for target, layer in now.layers.items()
        for name, check in layer.checks.items()
        if check.status.is_failure and (target, name) not in new
    ]:
        log.h2("Still failing")
        log.table(still, ("layer", "check", "status", "finding"))

    if plots := list(trends(history, changes)):
        from notebook_harness.notebook import figures

        log.h2("Trends")
        for plot in plots:
            axes = figures.lines(plot)
            axes.locator_params("x", integer=True)
            if not plot.log_y:
                axes.locator_params("y", integer=True)
            log.figure(axes, plot.title)

    log.h2("Layers")
    checks = list(dict.fromkeys(name for layer in now.layers.values() for name in layer.checks))
    grid = [
        (
            link(layer, layer.name),
            tag("b", "ok" if layer.ok else "NOT OK", style=f"color: {_GREEN if layer.ok else _RED}"),
            *(link(layer, badge(layer.checks[c].status), f".html#{c}") if c in layer.checks else "–" for c in checks),
            link(layer, "ipynb", ".ipynb"),
        )
        for layer in sorted(now.layers.values(), key=lambda layer: layer.ok)
    ]
    log.table(grid, ("layer", "verdict", *checks, "notebook"))
    devices = sorted({layer.device for layer in now.layers.values() if layer.device})
    kernels = f" Kernels ran on: {', '.join(devices)}." * bool(devices)
    log.p(f"Started {now.started}, with seed {now.seed}.{kernels} Each report lists what went unverified.")
