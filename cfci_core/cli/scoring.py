"""`cfci evaluate` and `compare`."""

__lazy_modules__ = [
    "cfci_core.cases.case_files",
    "cfci_core.export.score_files",
    "cfci_core.inference.segmenter",
    "cfci_core.measure",
    "cfci_core.measure.before_after",
    "cfci_core.measure.summary",
    "cfci_core.memory",
    "cfci_core.models",
    "cfci_core.workflows",
    "cfci_core.workflows.evaluation",
]

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import Options, ProtocolName
from cfci_core.cli import console, formatting, options
from cfci_core.errors import CfciError
from cfci_core.export.score_files import write_comparison, write_scores
from cfci_core.inference.segmenter import Segmenter
from cfci_core.labels import SCORED_REGIONS, Convention, Region, contains_subregions
from cfci_core.measure import comparison, summary
from cfci_core.measure.before_after import BeforeAfterScores
from cfci_core.measure.summary import CaseScores
from cfci_core.memory import enable_heap_reuse
from cfci_core.modality import Modality
from cfci_core.models import registry
from cfci_core.workflows import predictions as label_files
from cfci_core.workflows.evaluation import (
    exclude_modalities,
    score_case,
    score_models,
    score_with_corrections,
)

_TRAINED_ON_FOOTNOTE = "* The model was trained on this case."


def map_cases[T](
    sources: Sequence[CaseFiles], score_source: Callable[[CaseFiles], T]
) -> tuple[list[T], dict[str, str]]:
    """Apply `score_source` to all `sources` with a progress bar, continuing after a `CfciError`.

    Returns:
        The results of the successful cases, and the error messages of the others by case name.

    Raises:
        CfciError: Every case failed.
    """
    results, failures = [], {}
    with console.show_progress("Scoring") as report:
        for completed_count, source in enumerate(sources, 1):
            try:
                results.append(score_source(source))
            except CfciError as error:
                failures[source.name] = str(error)
                console.err.print(f"{source.name}: FAILED. {console.format_error(error)}")
            report(completed_count, len(sources), source.name)
    if not results:
        raise CfciError(f"No case could be scored: {len(failures)} of {len(sources)} failed.")
    return results, failures


def _raise_if_failed(failures: dict[str, str]) -> None:
    if failures:
        raise CfciError(f"{len(failures)} cases are missing from these figures: {', '.join(failures)}")


def _print_cavity_summary(cavities: "summary.CavitySummary") -> None:
    """Print the cavity's Dice, and its predicted volume in the cases whose reference labels none."""
    if cavities.dice:
        console.out.print(
            f"Resection cavity: Dice {formatting.format_interval(cavities.dice)}, "
            f"over the {cavities.dice.cases} cases whose reference labels one."
        )
    if cavities.unmatched_ml:
        volumes = ", ".join(f"{name} {volume_ml:.1f} mL" for name, volume_ml in cavities.unmatched_ml.items())
        console.out.print(
            f"Resection cavity predicted in {len(cavities.unmatched_ml)} of the "
            f"{cavities.unlabelled_case_count} cases whose reference labels none: {volumes}."
        )


def report_scores(cases: list[CaseScores], failures: dict[str, str], output_directory: Path | None) -> None:
    """Print the per-case scores and their means.

    Args:
        cases: The scores of one or more cases.
        failures: Error messages by case name, for the score files.
        output_directory: Receives the score files. None writes nothing.
    """
    console.print_table(
        ("Case", *(f"{metric} {region}" for metric in ("Dice", "HD95") for region in SCORED_REGIONS)),
        [
            (
                f"{case.name} *" if case.trained_on else case.name,
                *(
                    f"{case.regions[region].dice:.3f}" if region in case.regions else ""
                    for region in SCORED_REGIONS
                ),
                *(
                    f"{case.regions[region].hd95:.1f}" if region in case.regions else ""
                    for region in SCORED_REGIONS
                ),
            )
            for case in cases
        ],
        _TRAINED_ON_FOOTNOTE if any(case.trained_on for case in cases) else " ",
    )
    included_cases = summary.select_held_out_cases(cases)
    cohort_description = "cases that the model was TRAINED ON" if included_cases[0].trained_on else "cases"
    means, summary_scores = (
        summary.compute_metric_means(included_cases),
        summary.compute_card_scores(included_cases),
    )
    caption = f"Over {len(included_cases)} {cohort_description}."
    if (subregion_case_count := sum(contains_subregions(case.regions) for case in included_cases)) < len(
        included_cases
    ):
        caption += f" TC and ET are over the {subregion_case_count} that tell of them."
    if Region.ET in summary_scores.dice:
        caption += (
            f" Among those with ET, its Dice is {formatting.format_interval(summary_scores.dice[Region.ET])}."
        )
    if summary_scores.false_et_ml is not None:
        caption += f" Those with none get {summary_scores.false_et_ml:.2f} mL of false ET."
    console.print_table(
        ("Mean (95% interval)", *SCORED_REGIONS),
        [
            (
                metric,
                *(
                    formatting.format_interval(means[region][metric], 1 if metric == "hd95" else 3)
                    for region in SCORED_REGIONS
                ),
            )
            for metric in summary.METRICS
        ],
        caption,
    )
    _print_cavity_summary(summary.summarise_cavities(included_cases))
    if quality := summary.evaluate_confidence(included_cases):
        console.out.print(
            "Confidence: " + ", ".join(f"{name} {value:.3f}" for name, value in quality.items())
        )
    if output_directory:
        console.print_superseded_note(write_scores(cases, failures, output_directory), "Earlier scores")


def evaluate(
    cases: options.Cases,
    predictions: Annotated[
        Path | None, Option(help="Score these label files, named for their cases, not a model.")
    ] = None,
    model: options.Model = "default",
    out: options.OptionalOut = None,
    labels: options.ReferenceLabels = None,
    prediction_labels: Annotated[
        Convention | None, Option(help="The predictions' values. Default: as the references'.")
    ] = None,
    device: options.Device = "auto",
    protocol: options.Protocol = ProtocolName.DEFAULT,
    flips: options.Flips = None,
    without: Annotated[
        list[Modality] | None, Option(case_sensitive=False, help="Leave a scan out; may be repeated.")
    ] = None,
    corrections: Annotated[
        int,
        Option(min=0, help="Score after a simulated user has mended this many slices and propagated them."),
    ] = 0,
    allow_missing: options.AllowMissing = False,
    insist: options.Insist = False,
) -> None:
    """Score a model, or label files, against the cases' reference labels."""
    if predictions and corrections:
        raise CfciError(f"--corrections {corrections} needs a model, and cannot be used with --predictions.")
    discovered = label_files.find_references(cases) if predictions else console.discover_cases(cases)
    sources = [source.with_convention(labels) for source in discovered]
    if predictions:
        prediction_paths = label_files.find_predictions(sources, predictions)
        scores, failures = map_cases(
            sources,
            lambda source: label_files.score_file(
                source, prediction_paths.get(source.name), prediction_labels
            ),
        )
    else:
        enable_heap_reuse()
        segmenter = Segmenter(model, device=device)
        segment_options = Options(protocol=protocol, flips=flips, allow_missing=allow_missing, insist=insist)
        if corrections:
            pairs, failures = map_cases(
                sources,
                lambda source: score_with_corrections(
                    segmenter, *exclude_modalities(without or (), source, segment_options), corrections
                ),
            )
            scores = [after for _, after in pairs]
            console.print_table(
                *BeforeAfterScores([before for before, _ in pairs], scores).format_table(),
                "After the corrections:",
            )
        else:
            scores, failures = map_cases(
                sources, lambda source: score_case(segmenter, source, segment_options, without or ())
            )
    report_scores(scores, failures, out)
    _raise_if_failed(failures)


def compare(
    cases: options.Cases,
    model: Annotated[list[str], Option(help="Two or more, or the folder of `cfci ablate`.")],
    out: options.OptionalOut = None,
    labels: options.ReferenceLabels = None,
    device: options.Device = "auto",
    allow_missing: options.AllowMissing = False,
    insist: options.Insist = False,
) -> None:
    """Score several models on the same cases, each paired with the first."""
    enable_heap_reuse()
    segmenters = [Segmenter(path, device=device) for path in registry.locate_models(model)]
    if len(segmenters) < 2:
        raise CfciError(f"Give at least two models with --model; got {len(segmenters)}.")
    sources = [source.with_convention(labels) for source in console.discover_cases(cases)]
    segment_options = Options(allow_missing=allow_missing, insist=insist)
    scores, failures = map_cases(sources, lambda source: score_models(segmenters, source, segment_options))
    names = comparison.deduplicate_names([segmenter.description.info.name for segmenter in segmenters])
    cohort = dict(zip(names, zip(*scores, strict=True), strict=True))
    has_training_cases = any(case.trained_on for case_scores in scores for case in case_scores)
    console.print_table(
        *comparison.format_case_table(cohort), _TRAINED_ON_FOOTNOTE if has_training_cases else " "
    )
    caption = f"Gaps are to {names[0]}, paired over the cases that no model was trained on."
    console.print_table(*comparison.format_paired_table(cohort), caption)
    if out:
        console.print_superseded_note(write_comparison(cohort, failures, out), "Earlier scores")
    _raise_if_failed(failures)
