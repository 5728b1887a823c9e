"""Figures of results: four for scripts and notebooks, and the report's."""

from jaxrl_bias.report.figures.plots import plot, plot_against, plot_map, plot_sweep

__all__ = ["plot", "plot_against", "plot_map", "plot_sweep"]
