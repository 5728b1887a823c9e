"""report.html, a page that needs no other file, and its figures as files of their own."""

import base64
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
import xarray as xr

from jaxrl_bias.core.errors import UserError
from jaxrl_bias.report.cautions import banners
from jaxrl_bias.report.comparison import compare
from jaxrl_bias.report.figures.agents import agent_figures
from jaxrl_bias.report.figures.paper import paper
from jaxrl_bias.report.figures.studies import study_figures
from jaxrl_bias.report.figures.style import ReportFigure, styled
from jaxrl_bias.report.final import final_table
from jaxrl_bias.report.tables import Bold
from jaxrl_bias.results.directory import FIGURES, REPORT, Directory

_OPTIONS: dict[str, dict[str, Any]] = {
    # Without a date, the same results give the same files.
    "pdf": {"metadata": {"CreationDate": None}},
    "svg": {"metadata": {"Date": None}},
    "png": {"pil_kwargs": {"compress_level": 3}},
}
_SCREEN_DPI, _PRINT_DPI = 200, 300


def write_report(dataset: xr.Dataset, folder: Path) -> Path:
    """Write report.html and figures/ into `folder`, and return the page's path."""
    has_agents = dataset.attrs["kind"] == "agents"
    return write_page(
        folder,
        "report",
        (agent_figures if has_agents else study_figures)(dataset),
        about=dataset.attrs,
        alerts=list(banners(dataset)),
        final=final_table(dataset),
        comparison=_comparison(dataset) if has_agents else None,
    )


def write_page(
    folder: Path,
    template: str,
    drawings: Iterator[ReportFigure],
    about: Mapping[Any, Any],
    **parts: Any,
) -> Path:
    """The `drawings` are made here, one at a time, in our style."""
    contents: dict[str, bytes] = {}
    with styled():
        figures = [_render(drawing, contents) for drawing in drawings]
    page = (
        _templates()
        .get_template(f"{template}.html.jinja")
        .render(about=about, versions=json.loads(about["versions"]), figures=figures, **parts)
    )
    directory, contents[REPORT] = Directory(folder), page.encode()
    earlier = [name for name in directory.listed() if name.startswith(f"{FIGURES}/")]
    directory.write(contents)
    directory.remove([name for name in earlier if name not in contents])
    return folder / REPORT


def _render(drawing: ReportFigure, contents: dict[str, bytes]) -> dict[str, str]:
    """Add a figure's files to `contents`, and return what the page shows of it."""
    files = {suffix: io.BytesIO() for suffix in _OPTIONS}
    dpi = _PRINT_DPI if paper().width else _SCREEN_DPI
    for suffix, file in files.items():
        drawing.figure.savefig(file, format=suffix, dpi=dpi, **_OPTIONS[suffix])
        contents[f"{FIGURES}/{drawing.name}.{suffix}"] = file.getvalue()
    image = base64.b64encode(files["svg"].getvalue()).decode()
    return {
        "name": drawing.name,
        "title": drawing.title,
        "caption": drawing.caption,
        "image": image,
    }


def _comparison(dataset: xr.Dataset) -> Any:
    try:
        return compare(dataset)
    except UserError:  # there is nothing to compare, as with one agent or one seed
        return None


def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__, "templates")
    templates = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.tests["bold"] = lambda cell: isinstance(cell, Bold)
    return templates
