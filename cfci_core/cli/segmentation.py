"""`cfci segment`, `measure`, `cases` and `template`."""

__lazy_modules__ = [
    "cfci_core.cases.case",
    "cfci_core.cases.case_files",
    "cfci_core.discovery",
    "cfci_core.export.images",
    "cfci_core.export.record",
    "cfci_core.export.result_lookup",
    "cfci_core.export.results_directory",
    "cfci_core.export.volumes_table",
    "cfci_core.inference.segmenter",
    "cfci_core.io",
    "cfci_core.io.images",
    "cfci_core.measure.atlas",
    "cfci_core.measure.intensities",
    "cfci_core.preprocess.mni",
    "cfci_core.preprocess.prepare",
    "cfci_core.workflows.additional_images",
    "cfci_core.workflows.batch",
    "cfci_core.workflows.distributed",
    "cfci_core.workflows.label_import",
    "cfci_core.workflows.loading",
    "cfci_core.workflows.series_selection",
    "cfci_core.workflows.template",
]

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from cfci_core.cases.case import read_brain_mask
from cfci_core.cases.case_files import CaseFiles
from cfci_core.cases.options import Options, ProtocolName, as_transforms
from cfci_core.cli import console, formatting, options, viewer
from cfci_core.discovery import cases_csv
from cfci_core.errors import CfciError, Remedy
from cfci_core.export.images import MapKind
from cfci_core.export.record import build_record
from cfci_core.export.result_lookup import adopt_stored_names
from cfci_core.export.results_directory import ResultsDirectory
from cfci_core.export.volumes_table import build_table_row
from cfci_core.inference.segmenter import Segmenter
from cfci_core.io import files, tables
from cfci_core.io.images import ImageFile
from cfci_core.labels import Convention
from cfci_core.measure.atlas import read_atlas
from cfci_core.measure.intensities import format_intensity_table
from cfci_core.memory import enable_heap_reuse, freeze_imported_objects
from cfci_core.modality import Modality
from cfci_core.models.registry import DEFAULT_MODEL_NAME
from cfci_core.preprocess.mni import add_mni_location
from cfci_core.preprocess.prepare import prepare_unchecked
from cfci_core.workflows.additional_images import image_statistics
from cfci_core.workflows.batch import BatchRunner, CaseOutcome, ExtraOutputs
from cfci_core.workflows.distributed import ProcessShard
from cfci_core.workflows.label_import import import_labels
from cfci_core.workflows.loading import open_case
from cfci_core.workflows.series_selection import resolve_series
from cfci_core.workflows.template import build_template

Scan = Annotated[Path | None, Option(help="Use this file, whatever its name.")]


def _resolve_sources(case_paths: list[Path], scan_paths: dict[Modality, Path | None]) -> list[CaseFiles]:
    """Return the cases under `case_paths`, or the single case whose scans `scan_paths` overrides."""
    paths = {modality: path for modality, path in scan_paths.items() if path}
    if not case_paths and not paths:
        raise CfciError("Give a case folder, or the scans with --t1, --t1ce, --t2 and --flair.")
    if not paths:
        return console.discover_cases(case_paths)
    case_directory = (case_paths[0] if case_paths else next(iter(paths.values())).parent).resolve()
    needs_discovery = case_paths and len(paths) < len(Modality)
    source, *other_sources = (
        console.discover_cases(case_paths)
        if needs_discovery
        else [CaseFiles(case_directory.name, case_directory, {})]
    )
    if other_sources or len(case_paths) > 1:
        raise CfciError("--t1, --t1ce, --t2 and --flair are for one case, not for several.")
    # A path that does not exist in the working directory is relative to the case directory.
    resolved_paths = {
        m: path.absolute() if path.exists() else source.directory / path for m, path in paths.items()
    }
    return [source.with_selection({modality: ImageFile(path) for modality, path in resolved_paths.items()})]


def _print_outcome(outcome: CaseOutcome) -> None:
    """Print a case's volumes, location and notes to stdout, and its warnings and errors to stderr."""
    name, record = outcome.source.name, outcome.record
    if record:
        reuse_note = " (kept from an earlier run)" if outcome.is_reused else ""
        console.out.print(f"{name}: {formatting.format_volumes(record)}{reuse_note}")
        if record.location:
            console.out.print(f"{name}: {record.location.text}")
        for note in (*formatting.format_other_findings(record), *record.notes):
            console.out.print(f"{name}: {note}")
        for warning in record.warnings:
            console.err.print(f"{name}: Warning: {warning}")
    for superseded_directory in outcome.superseded_directories:
        console.print_superseded_note(superseded_directory, name)
    for error in outcome.errors:
        console.err.print(
            f"{name}: {'An extra file ' if record else ''}FAILED. {console.format_error(error)}"
        )


def segment(
    out: options.Out,
    cases: Annotated[
        list[Path] | None, Argument(help="Case folders, or folders of cases.", metavar="CASE...")
    ] = None,
    model: options.Model = DEFAULT_MODEL_NAME,
    device: options.Device = "auto",
    labels: options.WrittenLabels = Convention.BRATS2020,
    protocol: options.Protocol = ProtocolName.DEFAULT,
    flips: options.Flips = None,
    t1: Scan = None,
    t1ce: Scan = None,
    t2: Scan = None,
    flair: Scan = None,
    brain_mask: Annotated[Path | None, Option(help="Use this mask instead of finding the brain.")] = None,
    allow_missing: options.AllowMissing = False,
    insist: options.Insist = False,
    post_treatment: options.PostTreatment = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Also write them.")] = False,
    uncertainty: Annotated[bool, Option("--uncertainty", help="Also write QU-BraTS maps.")] = False,
    dicom_seg: Annotated[bool, Option("--dicom-seg", help="Also write DICOM SEG.")] = False,
    prepared: Annotated[
        bool, Option("--prepared", help="Also write the brain mask and the aligned scans.")
    ] = False,
    mni: Annotated[bool, Option("--mni", help="Also write the labels in MNI space.")] = False,
    atlas: Annotated[Path | None, Option(help="A label image in MNI space, in place of AAL3.")] = None,
    report: Annotated[
        bool, Option("--report", help="Also write each case's PDF. It needs no display.")
    ] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Segment cases. Writes OUT/<case>.nii.gz, OUT/<case>.json and OUT/volumes.csv."""
    sources = _resolve_sources(cases or [], dict(zip(Modality, (t1, t1ce, t2, flair), strict=True)))
    if brain_mask and len(sources) > 1:
        raise CfciError(f"--brain-mask is for one case, not for {len(sources)}.")

    enable_heap_reuse()
    with freeze_imported_objects():
        segment_options = Options(
            protocol=protocol,
            flips=flips,
            allow_missing=allow_missing,
            insist=insist,
            post_treatment=post_treatment,
            brain_mask=read_brain_mask(brain_mask) if brain_mask else None,
        )
        maps = {MapKind.PROBABILITY: probabilities, MapKind.UNCERTAINTY: uncertainty}
        extras = ExtraOutputs(
            tuple(kind for kind, is_requested in maps.items() if is_requested),
            dicom_seg,
            prepared,
            mni,
            read_atlas(atlas) if atlas else None,
        )
        batch = BatchRunner(
            Segmenter(model, device=device), ResultsDirectory(out), segment_options, labels, overwrite, extras
        )
    sources, outcomes = adopt_stored_names(batch.results_directory, sources), []
    with console.show_progress("Segmenting") as progress:
        progress(0, len(sources))
        for completed_count, outcome in enumerate(batch.run(sources, ProcessShard.from_environment()), 1):
            if outcome:
                outcomes.append(outcome)
                _print_outcome(outcome)
            progress(completed_count, len(sources), f"{completed_count} of {len(sources)}")
    failed_names = [outcome.source.name for outcome in outcomes if outcome.errors]
    if len(sources) > 1 or any(outcome.record for outcome in outcomes):
        console.print_superseded_note(batch.write_table(outcomes), "The table")
    if failed_names and len(sources) > 1:
        console.err.print(f"{len(failed_names)} of {len(sources)} cases failed: {', '.join(failed_names)}")
    reports_succeeded = not report or viewer.write_reports(
        [outcome.source for outcome in outcomes if outcome.record], out
    )
    if failed_names or not reports_succeeded:
        raise Exit(1)


def measure(
    file: Annotated[Path, Argument(help="A label file, from any tool.")],
    case: Annotated[Path | None, Option(help="Its scans, from which sides and location are told.")] = None,
    image: Annotated[
        list[Path] | None, Option(help="ADC, perfusion, PET or the like, to measure in each region.")
    ] = None,
    labels: options.ReferenceLabels = None,
    out: Annotated[Path | None, Option("--out", "-o", help="A .json or .csv file.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Measure the volumes, lesions and RANO diameters of any label file."""
    if image and not case:
        raise CfciError("--image needs --case, the scans to register it to.")
    statistics_by_image = {}
    if case:
        loaded_case = open_case(case)
        result = import_labels(file, loaded_case, labels)
        with suppress(CfciError):  # sides are reported even if there are too few scans to prepare
            prepared = prepare_unchecked(loaded_case, Options(allow_missing=True))
            result = add_mni_location(
                result.with_provenance(transforms=as_transforms(prepared.transforms)), prepared
            )
        statistics_by_image = {path.name: image_statistics(loaded_case, result, path) for path in image or ()}
    else:
        result = import_labels(file, None, labels)
    record = build_record(result, images=statistics_by_image)
    console.print_table(
        ("Region", "Volume (mL)", "Side"),
        [
            (
                name,
                "" if statistics.volume_ml is None else f"{statistics.volume_ml:.3f}",
                statistics.side or "",
            )
            for name, statistics in record.regions.items()
        ],
        formatting.format_lesions(record),
    )
    for name, intensities in statistics_by_image.items():
        console.print_table(*format_intensity_table(intensities), name)
    if out:
        files.check_inputs_not_overwritten([out], [file, *(image or ())])
        if out.exists() and not overwrite:
            raise CfciError(f"{out} exists.", Remedy.OVERWRITE)
        if out.suffix.lower() == ".csv":
            tables.write_csv(out, [build_table_row(result.case_name, {}, "imported", record)])
        else:
            tables.write_json(out, record)


def cases(
    folder: Annotated[Path, Argument(help="A case, or a folder of cases.")],
    write: Annotated[bool, Option("--write", help="Record DICOM choices in cases.csv, to edit.")] = False,
) -> None:
    """Show which file or series is selected for each scan."""
    sources = console.discover_cases([folder])
    if any(case.needs_classification for case in sources):
        sources = list(map(resolve_series, sources))
    console.print_table(
        ("Case", *Modality, "Labels"),
        [
            (
                case.name,
                *(
                    " or ".join(candidate.name for candidate in case.candidates.get(m, ())) or "-"
                    for m in Modality
                ),
                case.label_path.name if case.label_path else "-",
            )
            for case in sources
        ],
        "\n".join(f"{case.name}: {reason}" for case in sources for reason in case.selection_reasons.values()),
    )
    if write:
        if not (studies := [case for case in sources if case.study_code]):
            raise CfciError(f"{cases_csv.FILE_NAME} is for DICOM studies, and there are none here.")
        cases_csv.write_selections(studies, cases_csv.find_table_path(studies[0].directory))
        console.out.print(
            f"Wrote {cases_csv.FILE_NAME}. Edit it to change names, subjects, time points or series."
        )


def template(cases: options.Cases, out: options.Out) -> None:
    """Average skull-stripped cases into the template that defines the synthetic case's outline."""
    with console.show_progress("Averaging") as report:
        build_template(console.discover_cases(cases), out, report)
