"""Text formatting of model cards and result records."""

from typing import TYPE_CHECKING

from cfci_core.cases.calibration import Calibration
from cfci_core.labels import Region
from cfci_core.models.card import Estimate, ModelCard

if TYPE_CHECKING:
    from cfci_core.export.record import Record


def format_interval(value: Estimate | None, digits: int = 3, sign: str = "") -> str:
    """Format an estimate as "mean (low, high)".

    Args:
        value: The estimate. None gives "-".
        digits: The number of decimal places.
        sign: The sign option of the format specification, such as "+".
    """
    if value is None:
        return "-"
    mean, low, high = (f"{bound:{sign}.{digits}f}" for bound in (value.mean, value.low, value.high))
    return f"{mean} ({low}, {high})"


def _format_calibration(calibration: Calibration | None) -> str:
    if calibration is None:
        return "not calibrated"
    summaries = (
        f"{estimator.cases} {kind} cases, {estimator.coverage:.0%} intervals"
        for kind, estimator in calibration.estimators.items()
    )
    return f"{calibration.method} ({'; '.join(summaries)})"


def format_model_card(model: ModelCard) -> str:
    """Format the card `model` as a title line followed by indented fields."""
    protocol, training, scores = model.protocol, model.training, model.scores
    lines = {
        "Network": f"{', '.join(model.network.ablation_settings.values())}; {model.provenance}",
        "Knows": model.scope,
        "Runs on": (f"{protocol.window}³ windows" if protocol.window else "the whole brain")
        + f", mirrored passes: {protocol.flips}",
        "Training": training and f"{training.minutes:g} minutes on {training.hardware}",
        "Confidence": _format_calibration(model.calibration),
        "Lesions": model.lesion_classifier and f"classifier {model.lesion_classifier.method}",
    }
    if scores:
        dice = ", ".join(f"{region} {format_interval(value)}" for region, value in scores.dice.items())
        lines["Dice (95%)"] = f"{dice} on {scores.dice[Region.WT].cases} unseen patients: {scores.note}"
        if clinical := scores.clinical_dice:
            lines["Clinical"] = f"WT {format_interval(clinical)} on {clinical.cases} unseen patients"
        if scores.false_et_ml is not None:
            lines["False ET"] = f"{scores.false_et_ml:.2f} mL in patients who have none"
        for missing_scans, dice_by_region in scores.dice_without.items():
            lines[f"No {missing_scans}"] = ", ".join(
                f"{region} {value:.3f}" for region, value in dice_by_region.items()
            )
    lines["Credit"] = training and training.credit
    body = "".join(f"\n  {key:<14} {text}" for key, text in lines.items() if text)
    return f"{model.name}: {model.description}{body}"


def format_volumes(record: "Record") -> str:
    """Format the region volumes in `record` as one line."""
    if record.regions[Region.WT].volume_ml == 0:
        return "No tumour found"
    volumes = (f"{region} {record.regions[region].volume_ml:.1f}" for region in record.defined_regions)
    return f"{', '.join(volumes)} mL"


def format_other_findings(record: "Record") -> list[str]:
    """Format a line each for the resection cavity and the pending candidates, if `record` has them."""
    lines = []
    if record.cavity_ml:
        lines.append(f"Resection cavity: {record.cavity_ml:.1f} mL, not counted as tumour")
    if record.candidate_count:
        lines.append(
            f"Candidates: {record.candidate_count} ({record.candidates_ml or 0:.2f} mL), "
            "doubtful and in no volume; review them in the viewer"
        )
    return lines


def format_lesions(record: "Record") -> str:
    """Format the lesions, diameters, location and resection cavity in `record`, one per line."""
    lines = [f"Lesions: {record.lesion_count}" if record.regions[Region.WT].volume_ml else "No tumour found"]
    for number, lesion in enumerate(record.lesions, 1):
        named_diameters = [
            ("overall", lesion.overall_diameters),
            *(("ET", diameters) for diameters in lesion.foci),
            ("FLAIR", lesion.flair_diameters),
        ]
        diameters_text = "".join(
            f", {name} {diameters.long_mm:.1f} × {diameters.short_mm:.1f} mm"
            + ("" if diameters.measurable or name == "overall" else " (not measurable)")
            for name, diameters in named_diameters
            if diameters
        )
        location_text = f" ({lesion.location.text})" if lesion.location else ""
        lines.append(f"  {number}. {lesion.volume_ml:.3f} mL{location_text}{diameters_text}")
    if record.location:
        lines.append(f"Location: {record.location.text}")
    if record.cavity_ml:
        lines.append(f"Resection cavity: {record.cavity_ml:.3f} mL")
    return "\n".join(lines)
