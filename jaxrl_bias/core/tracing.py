"""What can be learnt of a computation without running it."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend


def bytes_of(tree: Any) -> int:
    """Of arrays, or of their shapes as `jax.eval_shape` gives them."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation of a traced function, those inside its loops, branches and calls included."""
    yield from jaxpr.eqns
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from equations(inner)
