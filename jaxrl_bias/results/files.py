"""The names in a results folder."""

RESULTS = "results.nc"
SUMMARY = "summary.csv"
EXPERIMENT = "experiment.toml"
REPORT = "report.html"
FIGURES = "figures"
PARAMETERS = "parameters"
CHECKPOINT = "checkpoint"
REPLACED = "replaced"
OWNED = (RESULTS, SUMMARY, EXPERIMENT, REPORT, FIGURES, PARAMETERS, CHECKPOINT)
