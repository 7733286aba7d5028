"""Puts schedules, and what is predicted of them, on one page."""

import json
import os
from collections.abc import Iterable, Sequence

from msl.backends.executable import Executable
from msl.diagnostics import bad_call
from msl.loader.sources import Source
from msl.simulator.predict import checked_size, load_all
from msl.support.arguments import Arguments, Size, Sizes, as_list, as_path, public_call
from msl.support.outputs import write_whole
from msl.topology import Topology
from msl.topology.groups import first_part
from msl.topology.load import as_topology
from msl.viewer.excerpt import Excerpt
from msl.viewer.markup import asset, document, element
from msl.viewer.predictions import predicted_views
from msl.viewer.ranks import check_ranks, wanted_ranks

_SCRIPTS = (
    "dom",
    "model",
    "lanes",
    "graph",
    "timeline",
    "highlight",
    "inspector",
    "keys",
    "saving",
    "app",
)
_DATA_VERSION = 2


class Page:
    """One HTML page that needs nothing else. As a notebook cell's result, it shows itself."""

    def __init__(self, html: str) -> None:
        self.html = html

    def save(self, path: str | os.PathLike[str]) -> None:
        write_whole(as_path(path, "the page's file"), self.html)

    def _repr_html_(self) -> str:
        # Without allow-same-origin, the page and the notebook cannot reach each other.
        return element(
            "iframe",
            srcdoc=self.html,
            sandbox="allow-scripts allow-downloads",
            title="msl schedule",
            style="width: 100%; height: 720px; border: 1px solid #dde2e9; resize: vertical",
        )

    def __repr__(self) -> str:
        return f"<Page of {len(self.html):,} characters>"


@public_call
def view(
    *sources: Source,
    target: str | None = None,
    arguments: Arguments = (),
    show: str | Iterable[int] | None = None,
    topology: Topology | str | os.PathLike[str] | None = None,
    nodes: int | None = None,
    ranks: int | None = None,
    size: Size | None = None,
    sizes: Sizes | None = None,
) -> Page:
    """Draws XML files, plans, scripts, library names, Programs or compiled files, faulty too.

    Scripts and library algorithms get `arguments`. `show` picks ranks. With `topology`, for which
    algorithms that take one are built, the page predicts a call of `size` bytes in detail, and the
    time of each of `sizes`. `ranks` takes a part of the machine, as in `tune`.
    """
    if not sources:
        raise bad_call("bad-argument", "view needs at least one schedule")
    if topology is None and any(given is not None for given in (nodes, ranks, size, sizes)):
        problem = "ranks, nodes and sizes are for predictions, which need a topology"
        raise bad_call("bad-argument", problem)
    wanted = None if show is None else wanted_ranks(show)
    machine = None if topology is None else first_part(as_topology(topology, nodes), ranks)
    files = load_all(sources, target, arguments, machine)
    return page_of(excerpts_of(files, wanted, machine), machine, size, sizes)


def excerpts_of(
    files: Sequence[Executable], wanted: list[int] | None, machine: Topology | None
) -> list[Excerpt]:
    """Raises MslError if no file has a rank that is wanted, or if one is too large to draw."""
    check_ranks(files, wanted)
    names = _without_folders([file.name for file in files])
    return [Excerpt(file, name, wanted, machine) for file, name in zip(files, names, strict=True)]


def page_of(
    excerpts: Sequence[Excerpt],
    machine: Topology | None = None,
    size: Size | None = None,
    sizes: Sizes | None = None,
) -> Page:
    size = None if size is None else checked_size(size)
    sweep = None if sizes is None else sorted(set(map(checked_size, as_list(sizes))))
    records = [excerpt.as_json() for excerpt in excerpts]
    templates = []
    if machine is not None:
        for number, (fields, views) in enumerate(predicted_views(excerpts, machine, size, sweep)):
            records[number] |= fields
            for name, markup in views.items():
                templates.append(element("template", markup, id=f"{name}-{number}"))
    data = json.dumps({"version": _DATA_VERSION, "files": records}, separators=(",", ":"))
    # With no `<` in it, nothing in the data can end its element or open a comment.
    block = element("script", data.replace("<", "\\u003c"), type="application/json", id="data")
    script = "\n".join(['"use strict";', *(asset(f"{name}.js") for name in _SCRIPTS)])
    title = ", ".join(dict.fromkeys(map(_title, excerpts)))
    body = "\n".join([asset("body.html"), *templates, block])
    return Page(document(title, body, asset("base.css") + asset("viewer.css"), script))


def _title(excerpt: Excerpt) -> str:
    name, codes = excerpt.dataflow.name, excerpt.status.codes
    return f"{name} ({codes})" if codes else name


def _without_folders(names: list[str]) -> list[str]:
    """The names, with absolute paths cut down to what tells the files apart."""
    folders = [os.path.dirname(name) for name in names if os.path.isabs(name)]
    common = os.path.commonpath(folders) if folders else ""
    return [os.path.relpath(name, common) if os.path.isabs(name) else name for name in names]
