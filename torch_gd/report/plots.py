"""Plots of training and of the fitted model. Each function takes one result or several, draws on `ax`, and returns it.

Without `ax` it creates a figure. A notebook displays it; elsewhere it needs no display, and `ax.figure.savefig`
saves it. `xlim` and `ylim` set the axis limits. With several targets, the first is plotted.
"""

from torch_gd.report.classification import calibration, confusion
from torch_gd.report.coefficient_plot import coefficients
from torch_gd.report.contour_plot import contour
from torch_gd.report.curves import final_loss, loss, path, sweep
from torch_gd.report.predictions import fitted
from torch_gd.report.residual_plots import qq, residuals

__all__ = [
    "calibration",
    "coefficients",
    "confusion",
    "contour",
    "final_loss",
    "fitted",
    "loss",
    "path",
    "qq",
    "residuals",
    "sweep",
]
