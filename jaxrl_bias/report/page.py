"""report.html, a page that needs no other file, and its figures as files of their own."""

import base64
import io
import json
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import xarray as xr

from jaxrl_bias.core.errors import UserError
from jaxrl_bias.report.cautions import banners
from jaxrl_bias.report.comparison import compare
from jaxrl_bias.report.figures.agents import agent_figures
from jaxrl_bias.report.figures.studies import study_figures
from jaxrl_bias.report.figures.style import ReportFigure, styled
from jaxrl_bias.report.final import final_table
from jaxrl_bias.results.directory import FIGURES, REPORT, Directory

# Without a date, the same results give the same files.
_FORMATS = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def write_report(dataset: xr.Dataset, folder: Path) -> Path:
    """Write report.html and figures/ into `folder`, and return the page's path."""
    has_agents = dataset.attrs["kind"] == "agents"
    drawings = agent_figures if has_agents else study_figures
    contents: dict[str, bytes] = {}
    with styled():
        figures = [_render(drawing, contents) for drawing in drawings(dataset)]
    page = _template().render(
        about=dataset.attrs,
        versions=json.loads(dataset.attrs["versions"]),
        alerts=list(banners(dataset)),
        final=final_table(dataset),
        figures=figures,
        comparison=_comparison(dataset) if has_agents else None,
    )
    directory, contents[REPORT] = Directory(folder), page.encode()
    earlier = [name for name in directory.listed() if name.startswith(f"{FIGURES}/")]
    directory.write(contents)
    directory.remove([name for name in earlier if name not in contents])
    return folder / REPORT


def _render(drawing: ReportFigure, contents: dict[str, bytes]) -> dict[str, str]:
    """Add a figure's files to `contents`, and return what the page shows of it."""
    files = {suffix: io.BytesIO() for suffix in _FORMATS}
    for suffix, file in files.items():
        drawing.figure.savefig(file, format=suffix, dpi=200, metadata=_FORMATS[suffix])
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


def _template() -> jinja2.Template:
    source = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
