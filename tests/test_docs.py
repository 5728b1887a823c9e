"""The manual's code, run as a reader would run it: from an installed wheel, in another folder."""

import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import jaxrl_bias as jb

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
    return folder


def follow(page, installed, write, spawn):
    """Save each block that names a file, and run the Python and the commands in their order."""
    script = [
        f"import jaxrl_bias; assert jaxrl_bias.__file__.startswith({str(installed)!r})",
        "from jaxrl_bias.cli.commands import app",
        "from jaxrl_bias.experiment.document import BUNDLED",
        f"assert BUNDLED.is_relative_to({str(installed)!r})",
    ]
    for language, name, code in BLOCK.findall((ROOT / page).read_text(encoding="utf-8")):
        if name:
            write(name, code)
        elif language == "python":
            script.append(code)
        elif language == "sh":
            commands = [shlex.split(line, comments=True)[1:] for line in code.splitlines()]
            script += [f"app({arguments}, standalone_mode=False)" for arguments in commands]
    process = spawn(write("page.py", "\n".join(script)), PYTHONPATH=str(installed))
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/extending.md", "docs/agents.md", "docs/policies.md"]
)
def test_a_page_runs(page, installed, write, spawn):
    follow(page, installed, write, spawn)
    assert list(Path("results").glob("*/summary.csv"))


@pytest.mark.slow
def test_dqn_solves_the_manuals_gymnasium_class(installed, write, spawn):
    follow("docs/environments.md", installed, write, spawn)
    # No start is more than four strides from the goal, and a policy that is lost pays 30.
    assert (jb.load("results/reach")["eval_return"][0, :, -1] >= -4).all()


@pytest.mark.slow
def test_the_tutorials_rule_runs_unchanged_in_tables_dqn_and_sac(installed, write, spawn):
    output = follow("docs/tutorial.md", installed, write, spawn)
    assert "baseline" in output and "Cautious against each rule" in output
    assert "Winning settings" in output and Path("results/score/report.html").exists()
    assert len(Path("cautious.py").read_text().splitlines()) <= 10
    assert Path("bias.pdf").stat().st_size
    bias = jb.load("results/idea")["bias_mean"].isel(config=slice(1, None), episode=-1)
    assert (bias.diff("config") < 0).all()  # more caution, less optimism
    assert (jb.load("results/deep")["spread_mean"].isel(step=-1) > 0).all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
