"""Pictures of the tasks that have no renderer that gives one."""

from typing import Any

import numpy as np

_CELL = 32  # pixels


def grid_picture(grid: np.ndarray) -> np.ndarray:
    """Of zeros and ones [height, width, channels]: each cell in the colour of its last channel."""
    from matplotlib import colormaps

    colours = np.vstack([np.zeros(3), colormaps["tab10"](np.arange(grid.shape[2]) % 10)[:, :3]])
    cells = colours[(grid * np.arange(1, grid.shape[2] + 1)).max(2)]
    return (255 * cells).astype(np.uint8).repeat(_CELL, 0).repeat(_CELL, 1)


def figure_picture(figure: Any) -> np.ndarray:
    """Of a Matplotlib figure, which is then closed."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    pyplot.close(figure)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()
