"""A JAX experiment engine for estimation bias in reinforcement learning.

Names load on first use, so that the command line can configure JAX before it starts.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl_bias import agents as agents
    from jaxrl_bias import envs as envs
    from jaxrl_bias import estimators as estimators
    from jaxrl_bias import losses as losses
    from jaxrl_bias import rules as rules
    from jaxrl_bias import testing as testing
    from jaxrl_bias.api import merge as merge
    from jaxrl_bias.api import plan as plan
    from jaxrl_bias.api import run as run
    from jaxrl_bias.core.errors import UserError as UserError
    from jaxrl_bias.experiment.document import Experiment as Experiment
    from jaxrl_bias.report.best import best as best
    from jaxrl_bias.report.comparison import compare as compare
    from jaxrl_bias.report.figures import plot as plot
    from jaxrl_bias.report.figures import plot_against as plot_against
    from jaxrl_bias.report.figures import plot_map as plot_map
    from jaxrl_bias.report.figures import plot_sweep as plot_sweep
    from jaxrl_bias.report.means import table as table
    from jaxrl_bias.results.policies import load_policy as load_policy
    from jaxrl_bias.results.store import load as load
    from jaxrl_bias.scoring import score as score
    from jaxrl_bias.training.evaluation import Evaluation as Evaluation
    from jaxrl_bias.training.policy import evaluate as evaluate
    from jaxrl_bias.training.policy import policy as policy
    from jaxrl_bias.training.train import train as train

__version__ = "0.2.0"

_PACKAGES = ("agents", "envs", "estimators", "losses", "rules", "testing")
_HOMES = {
    "Evaluation": "training.evaluation",
    "Experiment": "experiment.document",
    "UserError": "core.errors",
    "best": "report.best",
    "compare": "report.comparison",
    "evaluate": "training.policy",
    "load": "results.store",
    "load_policy": "results.policies",
    "merge": "api",
    "plan": "api",
    "plot": "report.figures",
    "plot_against": "report.figures",
    "plot_map": "report.figures",
    "plot_sweep": "report.figures",
    "policy": "training.policy",
    "run": "api",
    "score": "scoring",
    "table": "report.means",
    "train": "training.train",
}
__all__ = [*_PACKAGES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
