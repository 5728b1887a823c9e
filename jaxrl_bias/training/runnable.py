"""The one interface that the engine sees of anything that it runs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxrl_bias.core.settings import Scalar, Settings

Metrics = dict[str, Array]  # scalars or vectors. Our vectors are named `<metric>_by_<axis>`


class Footprint(NamedTuple):
    """The bytes that one run takes beside its state, and how to batch such runs."""

    update: int  # of what every step works on
    cpu_runs: tuple[int, int]  # the fewest and the most that a CPU core should train at once
    size_settings: str  # the ones to lower if a run does not fit
    measuring: int = 0
    compiling: int = 10**8  # what XLA takes to compile it, once for all runs
    host: int = 0  # of simulators, which stay on the host whatever the device


class Runnable(Settings):
    """All that decides a run but its seed and its schedule. The methods are for a single run.

    A subclass gives `start`, `advance`, `measure` and `footprint`. The rest are optional.
    """

    def start(self, key: Array) -> Any:
        """The state of a new run."""
        raise NotImplementedError

    def advance(self, state: Any, amount: Scalar) -> Any:
        """The state after `amount` more of the schedule's unit, a number that all runs share."""
        raise NotImplementedError

    def measure(self, state: Any, recorded: Scalar, evaluated: Scalar) -> tuple[Any, Metrics]:
        """The metrics now. They are used only if `recorded`, and costly ones if `evaluated`."""
        raise NotImplementedError

    def footprint(self, state: Any) -> Footprint:
        """From the shapes of a state."""
        raise NotImplementedError

    def metric_shapes(self, state: Any) -> Metrics:
        """Of what `measure` gives, from the shapes of a state."""
        return jax.eval_shape(type(self).measure, self, state, True, True)[1]

    @property
    def is_pure(self) -> bool:
        """False if a part of the state is in a simulator on the host, and so cannot be saved."""
        return True

    def simulator_version(self) -> str | None:
        """What identifies the code that runs on the host. None if nothing can."""
        return ""

    def reopen(self, state: Any) -> Any:
        """Give a restored state that is not pure a new simulator."""
        raise NotImplementedError

    @property
    def can_extend(self) -> bool:
        """Whether a longer run can go on from the final state of a shorter one."""
        return self.is_pure

    def trimmed(self, state: Any, length: int) -> Any:
        """A new state without the rows of its buffers that a run this long cannot fill.

        A longer run gets those rows back as zeros, so that is what `start` must put in them.
        """
        return state

    def totals(self, state: Any) -> Any:
        """What `measure` averages over the time since the last record, and then resets."""
        return ()

    def evaluated_metrics(self) -> tuple[str, ...]:
        """Those that are missing unless a record is `evaluated`."""
        return ()

    def keep_records(
        self, state: Any, metrics: Metrics, totals: Any, recorded: Any, evaluated: Any
    ) -> tuple[Any, Metrics, Any]:
        """A finished run's state, metrics and totals, had it taken only the `recorded` records.

        All but the state have a leading axis over the records that it did take.
        """
        return state, metrics, totals

    def first_update(self) -> int:
        """When learning begins. The steps before it are much cheaper than those after."""
        return 0

    def skip(self, state: Any, amount: int) -> Any:
        """Move the clock on without training, so that later steps can be timed."""
        return state

    def data(self) -> Any:
        """The traced values that decide a run. Its stored settings may not show them all."""
        return self

    def truth(self) -> dict[str, np.ndarray]:
        """Exact values to store beside the results."""
        return {}

    def q_values(self, state: Any) -> Array | None:
        """The learnt values [states, actions], if they are few enough to store."""
        return None

    def parameters(self, state: Any) -> Any:
        """What `keep_parameters` keeps."""
        raise NotImplementedError


def in_order(metrics: Mapping[str, Any]) -> list[str]:
    """The names in the order of a packed record: the scalars first."""
    return sorted(metrics, key=lambda name: (metrics[name].ndim, name))
