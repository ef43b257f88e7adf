"""`cfci follow-up` and `frequency-map`."""

__lazy_modules__ = [
    "cfci_core.cases.label_maps",
    "cfci_core.export",
    "cfci_core.export.mni",
    "cfci_core.export.results_directory",
    "cfci_core.geometry",
    "cfci_core.inference.segmenter",
    "cfci_core.io",
    "cfci_core.workflows.batch",
    "cfci_core.workflows.follow_up",
    "cfci_core.workflows.visit_order",
]

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from cfci_core.cases.label_maps import read_labels
from cfci_core.cases.options import Options
from cfci_core.cli import console, options
from cfci_core.errors import CfciError, Remedy
from cfci_core.export import follow_up_tables
from cfci_core.export.mni import FrequencyMap
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.geometry import Volume
from cfci_core.inference.segmenter import Segmenter
from cfci_core.io import files
from cfci_core.labels import Convention, Region
from cfci_core.memory import freeze_imported_objects
from cfci_core.models.registry import DEFAULT_MODEL_NAME
from cfci_core.workflows.batch import BatchRunner
from cfci_core.workflows.follow_up import resolve_choices, run_subject_follow_up
from cfci_core.workflows.visit_order import resolve_subjects


def _parse_targets(text: str | None) -> list[str] | None:
    """Return the lesion names in the comma-separated `text`: an empty list for "none", and None for None."""
    return None if text is None else [] if text == "none" else text.replace(",", " ").split()


def follow_up(
    cases: Annotated[
        list[Path],
        Argument(help="One patient's visits in order, or a folder of subjects.", metavar="CASE..."),
    ],
    out: options.Out,
    model: options.Model = DEFAULT_MODEL_NAME,
    device: options.Device = "auto",
    labels: options.WrittenLabels = Convention.BRATS2020,
    flips: options.Flips = None,
    allow_missing: options.AllowMissing = False,
    insist: options.Insist = False,
    post_treatment: options.PostTreatment = None,
    overwrite: options.Overwrite = False,
    keep_order: Annotated[
        bool, Option("--keep-order", help="Use the given order, even if dates or names contradict it.")
    ] = False,
    baseline: Annotated[
        str | None,
        Option(
            metavar="VISIT",
            help="The name or directory of the baseline. Default: the first visit after surgery.",
        ),
    ] = None,
    targets: Annotated[
        str | None,
        Option(
            metavar="LESIONS",
            help="Up to three lesions of the baseline, as in 1,3; or none. Default: the largest.",
        ),
    ] = None,
    after_surgery: Annotated[
        str | None,
        Option(
            metavar="VISIT",
            help="The first visit after surgery, or none. Default: inferred from cavities and names.",
        ),
    ] = None,
) -> None:
    """Measure change between visits. Writes OUT/<subject>_follow-up.json, .csv and .pdf."""
    with freeze_imported_objects():
        segment_options = Options(
            flips=flips, allow_missing=allow_missing, insist=insist, post_treatment=post_treatment
        )
        batch, failure_count = (
            BatchRunner(
                Segmenter(model, device=device), ResultsDirectory(out), segment_options, labels, overwrite
            ),
            0,
        )
    subjects = resolve_subjects(cases, console.discover_cases(cases), keep_order=keep_order)
    if single_visit_names := [subject.name for subject in subjects if len(subject.visits) < 2]:
        if len(single_visit_names) == len(subjects):
            raise CfciError("No subject here has two visits. Name one patient's cases in order: CASE CASE...")
        console.err.print(f"With one visit only: {', '.join(single_visit_names)}")
    for subject in (subject for subject in subjects if len(subject.visits) > 1):
        try:
            choices = resolve_choices(subject.visits, baseline, _parse_targets(targets), after_surgery)
            measurements, superseded_directories = run_subject_follow_up(batch, subject, choices)
        except CfciError as error:
            failure_count += 1
            console.err.print(f"{subject.name}: FAILED. {console.format_error(error)}")
            continue
        console.out.print("\n".join(["", subject.name, *follow_up_tables.format_findings(measurements), ""]))
        console.print_table(*follow_up_tables.format_change_table(measurements))
        if measurements.baseline.targets:
            console.out.print()
            console.print_table(*follow_up_tables.format_target_table(measurements))
        for warning in follow_up_tables.format_visit_warnings(measurements):
            console.err.print(f"Warning: {warning}")
        for directory in superseded_directories:
            console.print_superseded_note(directory, subject.name)
    if failure_count < len(subjects) - len(single_visit_names):
        console.print_superseded_note(batch.write_table([]), "The table")
        console.out.print(follow_up_tables.DISCLAIMER)
    if failure_count:
        raise Exit(1)


def frequency_map(
    results: Annotated[Path, Argument(help="The output folder of cfci segment.")],
    out: Annotated[Path, Option("--out", "-o", help="A .nii.gz file.")],
    region: Annotated[Region, Option(case_sensitive=False, help="What is counted.")] = Region.WT,
    overwrite: options.Overwrite = False,
) -> None:
    """Map the fraction of a cohort's tumours that cover each voxel in MNI space."""
    results_directory, frequencies = ResultsDirectory(results), FrequencyMap(region)
    records = {
        name: record
        for name in results_directory.list_case_names()
        if (record := results_directory.read_unverified_record(name))
    }
    files.check_inputs_not_overwritten([out], map(results_directory.get_label_path, records))
    if out.exists() and not overwrite:
        raise CfciError(f"{out} exists.", Remedy.OVERWRITE)
    for name, record in records.items():
        try:
            label_map = read_labels(
                results_directory.get_label_path(name), convention=record.labels.convention
            )
            frequencies.add(Volume(label_map.labels, label_map.grid), record.extract_provenance(), name)
        except CfciError as error:
            console.err.print(f"Left out: {error}")
    frequencies.write(out)
    console.out.print(f"Wrote {out}, of {frequencies.case_count} cases.")
