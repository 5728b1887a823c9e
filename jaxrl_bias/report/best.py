"""`jb.best`, and its winners as a table."""

import pandas as pd

from jaxrl_bias.analysis.best import Winners, pick
from jaxrl_bias.analysis.scores import Source, describe_score, direction
from jaxrl_bias.report.numbers import number_text
from jaxrl_bias.report.tables import Tabulated
from jaxrl_bias.results.naming import value_text


class Best(Winners, Tabulated):
    def tables(self) -> dict[str, pd.DataFrame]:
        score = "mean size" if direction(self.metric) == "nearer zero" else "mean"
        cells = (
            {
                "env": row.env,
                "agent": row.agent,
                "best setting": " ".join(f"{k}={value_text(v)}" for k, v in row.settings.items()),
                score: number_text(row.score),
                "settings tried": f"{row.tried:,}",
                "at the grid's edge": ", ".join(row.edges),
            }
            for row in self.winners.itertuples()
        )
        return {f"Best by {describe_score(self.metric, self.window)}": pd.DataFrame(cells)}


def best(
    source: Source,
    metric: str | None = None,
    window: str = "last_tenth",
    seeds: int | str | range | None = None,
    *,
    better: str | None = None,
) -> Best:
    """Pick each agent's best swept setting in each environment, from a dataset or its folder.

    `seeds` confirm the winners: a count or "A:B", by default as many as the tuning used. `better`
    is "higher" or "lower", for a metric of the user's own.
    """
    return Best(**vars(pick(source, metric, window, seeds, better)))
