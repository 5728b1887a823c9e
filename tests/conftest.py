import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import pytest

# Most tests spend their time compiling, and many compile the same small programs.
CACHE = str(Path(__file__).parents[1] / ".pytest_cache" / "xla")
jax.config.update("jax_compilation_cache_dir", CACHE)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
# Or the first worker would take three quarters of a GPU's memory, and leave the others too little.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_runtest_setup(item):
    if item.get_closest_marker("envpool") and not importlib.util.find_spec("envpool"):
        pytest.skip("needs the envpool extra: make setup-envpool")


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_programs():
    """Each kernel maps some memory, and XLA crashes at Linux's limit of 65,530 mappings."""
    yield
    jax.clear_caches()


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file in a fresh working directory."""
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    return write


@pytest.fixture
def spawn(tmp_path):
    """Start Python in the working directory of `write`, with stdout and stderr on one pipe."""
    processes = []

    def spawn(*arguments, **environment):
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ
            | {"JAX_COMPILATION_CACHE_DIR": CACHE, "JAX_PLATFORMS": "cpu"}
            | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        processes.append(process)
        return process

    yield spawn
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def command(spawn):
    """Run the command line, check its status, and return what it printed."""

    def command(*arguments, status=0, **environment):
        process = spawn("-m", "jaxrl_bias", *arguments, **environment)
        output, _ = process.communicate(timeout=300)
        assert process.returncode == status, output
        return output

    return command
