"""Writers for cohort scores. Existing files are backed up, never overwritten."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from cfci_core.export import plots
from cfci_core.export.superseded import move_to_backup
from cfci_core.io import tables
from cfci_core.measure import summary
from cfci_core.measure.comparison import ScoresByModel, collect_dice_values, compute_paired_rows
from cfci_core.measure.summary import CaseScores


def write_scores(
    cases: Sequence[CaseScores], failures: Mapping[str, str], output_directory: Path
) -> Path | None:
    """Write one model's `scores.csv`, `scores.json` and, given probabilities, `reliability.png`.

    Args:
        cases: The scores of each case.
        failures: The error message of each case that could not be scored, by case name.
        output_directory: The directory for the files.

    Returns:
        The backup directory of earlier score files, or None if there were none.
    """
    paths = csv_path, json_path, plot_path = [
        output_directory / name for name in ("scores.csv", "scores.json", "reliability.png")
    ]
    rows, summarised_cases = (
        [row for case in cases for row in case.to_rows()],
        summary.select_held_out_cases(cases),
    )
    content = {
        "summary": summary.compute_metric_means(summarised_cases),
        "summarised": [case.name for case in summarised_cases],
        "headline": summary.compute_card_scores(summarised_cases),
        "cavity": summary.summarise_cavities(summarised_cases),
        "confidence": summary.evaluate_confidence(summarised_cases),
        "failures": failures,
        "cases": rows,
    }
    with move_to_backup(paths) as backup_directory:
        tables.write_csv(csv_path, rows)
        tables.write_json(json_path, content)
        if (bins := summary.sum_reliability_bins(summarised_cases)) is not None and bins[0].any():
            plots.write_reliability_plot(bins, plot_path)
    return backup_directory


def write_comparison(
    cohort: ScoresByModel, failures: Mapping[str, str], output_directory: Path
) -> Path | None:
    """Write `comparison.csv`, `paired.csv`, `comparison.json` and `comparison.png` for several models.

    Args:
        cohort: Each model's scores on the same cases.
        failures: The error message of each case that could not be scored, by case name.
        output_directory: The directory for the files.

    Returns:
        The backup directory of an earlier comparison, or None if there was none.
    """
    names = ("comparison.csv", "paired.csv", "comparison.json", "comparison.png")
    paths = cases_path, paired_path, json_path, plot_path = [output_directory / name for name in names]
    rows = [
        {"model": model} | row for model, cases in cohort.items() for case in cases for row in case.to_rows()
    ]
    paired = compute_paired_rows(cohort)
    figure = Figure((11, 4.5), layout="constrained")
    plots.plot_dice(figure, collect_dice_values(cohort))
    with move_to_backup(paths) as backup_directory:
        tables.write_csv(cases_path, rows)
        tables.write_csv(paired_path, paired)
        tables.write_json(json_path, {"paired": paired, "failures": failures, "cases": rows})
        plots.save_figure(figure, plot_path)
    return backup_directory
