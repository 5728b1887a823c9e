"""Rules: each way of turning an ensemble's next values into a target, written once."""

from jaxrl_bias.core.randomness import greedy
from jaxrl_bias.rules.adaptive import AdaptiveEBQL, AdaptiveTQC
from jaxrl_bias.rules.base import Rule
from jaxrl_bias.rules.published import (
    DQL,
    EBQL,
    QL,
    REDQ,
    TQC,
    Averaged,
    Maxmin,
    Pessimistic,
    WeightedDouble,
)
from jaxrl_bias.rules.soft import Mellowmax, Softmax

RULES: dict[str, type[Rule]] = {
    "ql": QL,
    "dql": DQL,
    "ebql": EBQL,
    "averaged": Averaged,
    "maxmin": Maxmin,
    "redq": REDQ,
    "tqc": TQC,
    "softmax": Softmax,
    "mellowmax": Mellowmax,
    "weighted_double": WeightedDouble,
    "pessimistic": Pessimistic,
    "adaptive_ebql": AdaptiveEBQL,
    "adaptive_tqc": AdaptiveTQC,
}

__all__ = [
    "DQL",
    "EBQL",
    "QL",
    "REDQ",
    "RULES",
    "TQC",
    "AdaptiveEBQL",
    "AdaptiveTQC",
    "Averaged",
    "Maxmin",
    "Mellowmax",
    "Pessimistic",
    "Rule",
    "Softmax",
    "WeightedDouble",
    "greedy",
]
