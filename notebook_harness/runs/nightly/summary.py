"""The summary of a nightly run: what changed, then every layer, then the trends."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import quote

from notebook_harness.core.result import Plot, Status
from notebook_harness.errors import UsageError
from notebook_harness.files import shipped
from notebook_harness.notebook import markup
from notebook_harness.notebook.badges import AMBER, BLUE, GREEN, GREY, RED, badge, banner
from notebook_harness.notebook.markup import Html, join, tag
from notebook_harness.notebook.output import NotebookOutput
from notebook_harness.runs.nightly import exports
from notebook_harness.runs.nightly.archive import Archive
from notebook_harness.runs.nightly.changes import Change, Kind, find_changes
from notebook_harness.runs.nightly.digest import LayerDigest, RunDigest
from notebook_harness.runs.nightly.trends import trends
from notebook_harness.runs.reports.ownership import OutputFolder

VIEWS = ("junit.xml", "summary.md", "summary.ipynb", "index.html")
_COLOURS = {Kind.FAILING: RED, Kind.CAUSE: RED, Kind.FIXED: GREEN, Kind.NEW: GREY, Kind.VERSIONS: GREY}
_CHANGES_SHOWN = 25


def show_summary(folder: str, run: str | None = None) -> None:
    """Displays the summary of a run in the running notebook. `folder` is what `nightly` had for --out."""
    archive = Archive(Path(folder))
    if not (finished := archive.finished()):
        raise UsageError(f"{archive.folder.resolve()} holds no finished nightly run. Set `folder` to its --out.")
    history, unreadable = archive.history(run or finished[-1])
    _write(NotebookOutput(), history, find_changes(history, unreadable), _reports(archive, history[-1], Path.cwd()))


def publish(archive: Archive, history: Sequence[RunDigest], changes: Sequence[Change], folder: Path) -> None:
    """Writes the views of the last of these runs into `folder`."""
    from notebook_harness.notebook import export

    now, log = history[-1], NotebookOutput(display=False)
    _write(log, history, changes, _reports(archive, now, folder))
    # No user code runs here, so a kernel would only add a way to fail. Run All gives the same outputs.
    template = export.read_notebook((shipped("templates") / "summary.ipynb").read_text(encoding="utf-8"))
    home = Path(os.path.relpath(archive.folder, folder)).as_posix()
    notebook = export.filled(template, {"folder": home, "run": now.run}, log.displayed)
    contents = (
        exports.junit(now),
        exports.markdown_summary(now, changes, since(history)),
        export.to_text(notebook),
        export.to_html(notebook, f"Nightly run {now.number}: {now.verdict}"),
    )
    out = OutputFolder(folder)
    out.write(dict(zip(VIEWS, contents, strict=True)))
    out.tidy()


def since(history: Sequence[RunDigest]) -> str:
    return f"Changed since run {history[-2].number}" if len(history) > 1 else "New in this first run"


def _reports(archive: Archive, run: RunDigest, start: Path) -> str:
    return Path(os.path.relpath(archive.run_folder(run.run) / "layers", start)).as_posix()


def _write(log: NotebookOutput, history: Sequence[RunDigest], changes: Sequence[Change], reports: str) -> None:
    now = history[-1]

    def link(layer: LayerDigest, text: object, checks: Sequence[str] = (), suffix: str = ".html") -> Html:
        return markup.link(quote(f"{reports}/{layer.stem}{suffix}") + "".join(f"#{c}" for c in checks[:1]), text)

    log.h1(f"Nightly run {now.number}")
    log.bundle({"text/html": banner(now.verdict, now.ok), "text/plain": now.verdict})
    log.h2(since(history), anchor="changes")
    _write_changes(log, now, changes, link)
    new = {(c.target, check) for c in changes if c.kind in (Kind.FAILING, Kind.CAUSE) for check in c.checks}
    if still := [
        (link(layer, layer.name, old), ", ".join(old), badge(status), headline)
        for target, layer in now.layers.items()
        for (status, headline), names in layer.failures().items()
        if (old := [name for name in names if (target, name) not in new and not layer.checks[name].never_ran])
    ]:
        log.h2("Still failing")
        log.table(still, ("layer", "checks", "status", "finding"))
    _write_trends(log, list(trends(history, changes)))
    log.h2("Layers")
    _write_grid(log, list(now.layers.values()), link)
    devices = sorted({layer.device for layer in now.layers.values() if layer.device})
    kernels = f" Kernels ran on: {', '.join(devices)}." if devices else ""
    log.p(f"Started {now.started}, with seed {now.seed}.{kernels} Each report lists what went unverified.")


def _coloured(text: str, colour: str) -> Html:
    return tag("b", text, style=f"color: {colour}")


def _write_changes(log: NotebookOutput, now: RunDigest, changes: Sequence[Change], link: Callable[..., Html]) -> None:
    rows = [
        (
            _coloured(change.kind, _COLOURS.get(change.kind, AMBER)),
            link(now.layers[change.target], change.layer, change.checks) if change.target else change.layer,
            ", ".join(change.checks),
            change.detail,
        )
        for change in changes
    ]
    columns, rest = ("change", "layer", "checks", "detail"), rows[_CHANGES_SHOWN:]
    more = markup.folded(f"{len(rest)} more", markup.table(columns, rest)) if rest else ""
    page = join([markup.table(columns, rows[:_CHANGES_SHOWN]), more]) if rows else tag("p", "Nothing.")
    log.bundle({"text/html": page, "text/plain": "\n".join(map(str, changes)) or "Nothing."})


def _write_trends(log: NotebookOutput, plots: list[Plot]) -> None:
    if not plots:
        return
    from matplotlib.ticker import MaxNLocator

    from notebook_harness.notebook import figures

    log.h2("Trends")
    for plot in plots:
        axes = figures.lines(plot)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if not plot.log_y:
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        log.figure(axes, plot.title)


def _write_grid(log: NotebookOutput, layers: list[LayerDigest], link: Callable[..., Html]) -> None:
    def cell(layer: LayerDigest, name: str) -> object:
        if (check := layer.checks.get(name)) is None:
            return "–"
        measured = check.informs and check.status == Status.PASSED
        return link(layer, _coloured("measured", BLUE) if measured else badge(check.status), [name])

    def verdict(layer: LayerDigest) -> Html:
        good = ("not verified", BLUE) if layer.only_measured else ("ok", GREEN)
        return _coloured(*(good if layer.ok else ("NOT OK", RED)))

    checks = list(dict.fromkeys(name for layer in layers for name in layer.checks))
    rows = [
        (link(layer, layer.name), verdict(layer), *(cell(layer, c) for c in checks), link(layer, "ipynb", (), ".ipynb"))
        for layer in sorted(layers, key=lambda layer: layer.ok)
    ]
    log.table(rows, ("layer", "verdict", *checks, "file"))
