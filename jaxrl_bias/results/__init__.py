"""The dataset, its files, statistics, figures and the report."""
