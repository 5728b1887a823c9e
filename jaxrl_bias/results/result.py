"""What is known of one configuration, in the form that can be added to."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results.moments import Moments


@dataclass(frozen=True)
class Label:
    """How a configuration is named and recognised."""

    agent: str
    env: str
    swept: dict[str, Any]  # by column name
    settings: str = "{}"  # JSON: every setting, defaults included
    fingerprint: str = ""  # equal only if everything that decides a run is


@dataclass
class Result:
    label: Label
    times: np.ndarray
    kept: Seeds  # the seeds whose own curves are kept
    moments: dict[str, Moments] = field(default_factory=dict)  # [records, ...], over all seeds
    curves: dict[str, np.ndarray] = field(default_factory=dict)  # [kept, records], scalar metrics
    q_values: Moments | None = None  # the last acting values [states, actions] of a small MDP
    truth: dict[str, np.ndarray] = field(default_factory=dict)  # as `dataset.TRUTHS` names
    finished: Seeds = field(default_factory=Seeds)
    restarts: int = 0  # runs whose episode was cut short by resuming without their simulator

    def add_moments(self, moments: dict[str, Moments], q_values: Moments | None) -> None:
        for name, more in moments.items():
            self.moments[name] = self.moments[name].merge(more) if name in self.moments else more
        if q_values is not None:
            self.q_values = q_values if self.q_values is None else self.q_values.merge(q_values)

    def add_curves(self, seeds: np.ndarray, curves: dict[str, np.ndarray]) -> None:
        """Keep those of the rows [seeds, records] that belong to kept seeds."""
        given, rows = self.kept.locate(seeds)
        for name, curve in curves.items():
            if name not in self.curves:
                self.curves[name] = np.full((len(self.kept), len(self.times)), np.nan, np.float32)
            self.curves[name][rows] = curve[given]

    def absorb(self, other: "Result") -> None:
        """Add the seeds of another result of the same configuration."""
        self.add_moments(other.moments, other.q_values)
        own = other.kept & other.finished
        _, rows = other.kept.locate(own.array())
        self.add_curves(own.array(), {name: curve[rows] for name, curve in other.curves.items()})
        self.finished |= other.finished
        self.restarts += other.restarts

    def blank(self, kept: Seeds) -> "Result":
        """A result of the same configuration that holds no seed yet."""
        moments = {name: Moments.empty(m.size.shape) for name, m in self.moments.items()}
        return Result(self.label, self.times, kept, moments, truth=self.truth)

    def copy(self) -> "Result":
        curves = {name: curve.copy() for name, curve in self.curves.items()}
        return replace(self, moments=dict(self.moments), curves=curves)
