"""Matplotlib charts that need no GUI backend."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure, FigureBase
from numpy.typing import NDArray

from cfci_core.io import files
from cfci_core.labels import PAPER_COLOURS, SCORED_REGIONS, Label, Region
from cfci_core.measure.follow_up_record import FollowUp

_MAX_TICK_COUNT = 8


def save_figure(figure: Figure, path: Path, dpi: int = 130) -> None:
    """Write `figure` to `path` atomically, at `dpi` dots per inch."""
    with files.replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=dpi)


def escape_mathtext(text: str) -> str:
    """Return `text` with dollar signs escaped, so that matplotlib does not parse it as mathtext."""
    return text.replace("$", r"\$")


def write_training_curves(losses: Sequence[float], learning_rates: Sequence[float], path: Path) -> None:
    """Write a plot of the per-step `losses`, their moving average and `learning_rates` to `path`."""
    figure = Figure((9, 3.4), layout="constrained")
    loss_axes, rate_axes = figure.subplots(1, 2)
    steps, window_size = np.arange(1, len(losses) + 1), max(len(losses) // 40, 1)
    loss_axes.plot(steps, losses, color="0.8", linewidth=0.6)
    loss_axes.plot(steps[window_size - 1 :], np.convolve(losses, np.ones(window_size) / window_size, "valid"))
    loss_axes.set(xlabel="Step", ylabel=f"Loss, and its mean over {window_size} steps")
    rate_axes.plot(steps, learning_rates)
    rate_axes.set(xlabel="Step", ylabel="Learning rate")
    save_figure(figure, path)


def write_reliability_plot(bins: NDArray, path: Path) -> None:
    """Write a reliability diagram to `path`.

    Args:
        bins: Shape (3, bin count): voxel count, summed probability and positive count per bin.
        path: The image file to write.
    """
    voxel_counts, probability_sums, positive_counts = bins[:, bins[0] > 0]
    figure = Figure((4.6, 5.4), layout="constrained")
    curve_axes, count_axes = figure.subplots(2, 1, sharex=True, height_ratios=(4, 1))
    curve_axes.plot([0, 1], [0, 1], "--", color="0.6")
    curve_axes.plot(probability_sums / voxel_counts, positive_counts / voxel_counts, "o-")
    curve_axes.set(ylabel="Share that the reference marks", title="Within the found or true tumour")
    count_axes.bar(probability_sums / voxel_counts, voxel_counts, 0.04, log=True)
    count_axes.set(xlabel="Probability of WT, TC or ET", ylabel="Voxels")
    save_figure(figure, path)


def plot_dice(figure: Figure, dice: Mapping[str, Mapping[Region, Sequence[float]]]) -> None:
    """Plot each case's Dice under each model, with one subplot per region.

    A pickable line joins the values of each case. Its `gid` is the case's index.

    Args:
        figure: An empty figure to draw on.
        dice: Per-case Dice by model name and region, with the cases in the same order throughout.
    """
    x_positions = np.arange(len(dice))
    for axes, region in zip(
        figure.subplots(1, len(SCORED_REGIONS), sharey=True), SCORED_REGIONS, strict=True
    ):
        values = np.array([model_dice[region] for model_dice in dice.values()], float)
        for case_index, case_dice in enumerate(values.T):
            style = {"color": "#5b8def", "alpha": 0.5, "linewidth": 0.7, "markersize": 4}
            axes.plot(x_positions, case_dice, "o-", picker=5, gid=str(case_index), **style)
        if np.isfinite(values).any():
            axes.plot(x_positions, np.nanmean(values, 1), "_", color="#e8590c", markersize=26, mew=2.5)
        axes.set_xticks(x_positions, [escape_mathtext(name) for name in dice], rotation=30, ha="right")
        axes.set(title=region, xlim=(-0.5, len(dice) - 0.5), ylim=(-0.03, 1.03))
    figure.axes[0].set_ylabel("Dice per case; the bar is the mean")


def plot_volume_curves(figure: FigureBase, follow_up: FollowUp, text_colour: str = "black") -> None:
    """Plot each region's volume over time, with a band of rescan noise around the baseline.

    Args:
        figure: An empty figure or subfigure to draw on.
        follow_up: The measurements to plot.
        text_colour: The matplotlib colour of titles and ticks.
    """
    points, baseline_index = follow_up.time_points, follow_up.baseline_index
    regions = [
        region for region in SCORED_REGIONS if any(point.volume_ml[region] is not None for point in points)
    ]
    days = [index if point.day is None else point.day for index, point in enumerate(points)]
    tick_step = -(-len(points) // _MAX_TICK_COUNT)
    tick_labels = [
        escape_mathtext(point.visit if len(point.visit) < 16 else f"…{point.visit[-12:]}") for point in points
    ]
    tick_style = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if len(points) > 2 else {}
    for axes, region in zip(figure.subplots(1, len(regions), squeeze=False)[0], regions, strict=True):
        volumes, noise = np.array(
            [(point.volume_ml[region], point.baseline_noise_ml[region]) for point in points], float
        ).T
        colour = np.divide(
            PAPER_COLOURS[{Region.WT: Label.ED, Region.TC: Label.NCR}.get(region, Label.ET)], 255
        )
        baseline_ml = volumes[baseline_index]
        axes.fill_between(
            days, baseline_ml - noise, baseline_ml + noise, color="0.5", alpha=0.18, linewidth=0
        )
        axes.axvline(days[baseline_index], color="0.5", linestyle="--", linewidth=0.8)
        axes.plot(
            days[: baseline_index + 1], volumes[: baseline_index + 1], "o:", color=colour, fillstyle="none"
        )
        axes.plot(days[baseline_index:], volumes[baseline_index:], "o-", color=colour, clip_on=False)
        axes.set_xticks(days[::tick_step], tick_labels[::tick_step], **tick_style)
        axes.set_title(f"{region} (mL)", color=text_colour, fontsize=9)
        axes.margins(x=0.15, y=0.12)
        axes.set_ylim(bottom=0)
        axes.set_facecolor("none")
        axes.tick_params(colors=text_colour, labelsize=8)
        axes.spines[:].set_color("0.5")
        axes.spines[["top", "right"]].set_visible(False)
