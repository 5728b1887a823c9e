"""The page, its files, and the table on the terminal."""

import base64
import re
import warnings
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pandas as pd
from test_figures import NAN, around, dataset, result

from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.report.figures.agents import agent_figures
from jaxrl_bias.report.page import write_report
from jaxrl_bias.report.tables import plain_table

LABELS = ["<script>", r"$\x$", "_hidden", "=1+1", "../x", "漢字"]


def run(agent, **more):
    return result(agent, bias=around(1, 2), rmse=around(3, 4), **{"return": around(5, 6)}, **more)


def page_of(results, folder):
    return write_report(results, folder).read_text(encoding="utf-8")


def test_the_page_is_self_contained_and_labels_stay_text(tmp_path):
    notes = tmp_path / "figures" / "mine.txt"
    notes.parent.mkdir()
    notes.touch()
    results, settings = dataset(*map(run, LABELS), description="<b>"), dict(mpl.rcParams)
    with warnings.catch_warnings(record=True) as caught:
        page = page_of(results, tmp_path)

    assert not caught
    assert dict(mpl.rcParams) == settings
    assert "<td>&lt;script&gt;</td>" in page
    assert not re.search("<script|<b>|https?:", page)
    assert 'id="comparison"' in page
    assert 'class="alert"' not in page
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*")}
    assert files == {
        ".written.json",
        "report.html",
        *(
            f"figures/{name}"
            for name in ("mine.txt", "overview.pdf", "overview.png", "overview.svg")
        ),
    }
    (image,) = map(base64.b64decode, re.findall('base64,(.*?)"', page))
    assert image == (tmp_path / "figures" / "overview.svg").read_bytes()
    assert {*LABELS, "Bias", "RMSE"} <= set(ElementTree.fromstring(image).itertext())
    assert b"/Type3" not in (tmp_path / "figures" / "overview.pdf").read_bytes()


def test_an_unfinished_sweep_says_how_far_it_is(tmp_path):
    done, begun = run("A"), result("B", bias=around(1, NAN), diverged=[[0, NAN]] * 3)
    begun.finished, begun.restarts = Seeds(), 2
    page = page_of(dataset(done, begun, complete=0), tmp_path)
    assert "This sweep is unfinished.</strong> 3 of 6 runs are done" in page
    assert "cut short by a restart: 2." in page


def test_a_sweep_with_no_record_yet_has_a_page(tmp_path):
    blank = result("A", bias=[[NAN]], diverged=[[NAN]])
    blank.finished = Seeds()
    assert "0 of 1 runs are done" in page_of(dataset(blank, complete=0), tmp_path)


def test_runs_that_all_diverged_are_announced(tmp_path):
    lost = [result("A", swept={"drop": n}, bias=[[NAN]] * 2, diverged=[[1]] * 2) for n in (0, 1)]
    assert "4 of 4 runs diverged." in page_of(dataset(*lost), tmp_path)


def test_one_seed_and_one_record_make_a_page_with_no_comparison(tmp_path):
    page = page_of(dataset(result("A", bias=[[0.25]], rmse=[[1.0]])), tmp_path)
    assert "<td>0.25</td>" in page
    assert 'id="comparison"' not in page


def test_the_figures_follow_what_was_swept_and_measured():
    vectors = {"bias_by_start": np.ones((3, 2, 2)), "dropped_by_member": np.ones((3, 2, 4))}
    results = dataset(*[
        run("TQC", swept={"members": members, "drop": drop}, **vectors)
        for members in (2, 5)
        for drop in (0, 1)
    ])  # fmt: skip
    drawings = {drawing.name: drawing.figure for drawing in agent_figures(results)}
    sweeps = ["map_rmse", "map_return", "sweep_members", "sweep_drop"]
    assert list(drawings) == ["overview", "by_start", *sweeps, "diagnostics"]
    assert [ax.get_ylabel() for ax in drawings["overview"].axes] == [
        "Bias",
        "RMSE",
        "Training return",
    ]
    assert len(drawings["diagnostics"].axes[0].lines) == 4 * 4


def printed(title="", **columns):
    return plain_table(title, pd.DataFrame(columns), width=80).splitlines()


def test_tables_print_text_as_it_is_and_align_numbers():
    title, _, _, *rows = printed("[red]", agent=["[b]A[/b]", ":smile:"], bias=["-10.5", "2.5"])
    assert [title, *rows] == ["[red]", "[b]A[/b]  -10.5", ":smile:     2.5"]


def test_a_wide_table_is_printed_in_parts_that_each_name_their_rows():
    figures = {f"metric{i}": [f"{i}.123456 ± 0.000012", f"{i}.5 ± 0.1"] for i in range(6)}
    lines = printed(agent=["QL", "QL"], env=["chain", "roulette"], **figures, seeds=["3", "3"])
    assert max(map(len, lines)) <= 80
    assert sum(line.split()[:2] == ["QL", "roulette"] for line in lines) == 2
    assert all(cell in "\n".join(lines) for cells in figures.values() for cell in cells)
    assert lines[-1] == "In every row: seeds 3"


def test_a_label_wider_than_the_terminal_is_not_cut():
    assert printed(agent=["x" * 200], bias=["1.5"])[-1] == "x" * 200 + "   1.5"
