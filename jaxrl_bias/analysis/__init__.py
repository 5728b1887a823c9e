"""From a dataset to verdicts: scores, intervals, comparisons and the best settings."""
