"""Text of the findings and methods sections of a report."""

from cfci_app.model.result_item import ResultItem
from cfci_app.render import formatting
from cfci_app.render.findings import format_candidate_summary
from cfci_core import __version__
from cfci_core.cases.result import Result
from cfci_core.labels import Region, contains_subregions

_PAPER_TITLE = (
    "Selective Complementary Feature Fusion and Modal Feature Compression Interaction for Brain Tumor "
    "Segmentation"
)


def format_findings(item: ResultItem) -> str:
    """Summarise the tumour, cavity and candidates of `item`, whose measurements must be computed."""
    assert item.result is not None
    cavity_text = formatting.format_millilitres(item.cavity_ml)
    sentences = [
        _format_tumour_findings(item),
        f"The resection cavity is {cavity_text} mL, and is not counted as tumour." * bool(item.cavity_ml),
        format_candidate_summary(item.result),
    ]
    return " ".join(filter(None, sentences))


def _format_tumour_findings(item: ResultItem) -> str:
    assert item.statistics is not None and item.lesions is not None
    statistics, lesion_count = item.statistics, len(item.lesions)
    if not lesion_count:
        return f"{formatting.format_headline(item)}."
    text = formatting.format_headline(item) + (
        f". It forms {lesion_count} separate lesions." if lesion_count > 1 else "."
    )
    if statistics[Region.TC].volume_ml == 0:
        text += " No core or enhancement is marked."
    elif (enhancing_ml := statistics[Region.ET].volume_ml) is not None:
        core_text = formatting.format_millilitres(statistics[Region.TC].volume_ml)
        text += (
            f" The core is {core_text} mL, of which "
            f"{formatting.format_millilitres(enhancing_ml) + ' mL' if enhancing_ml else 'none'} enhances."
        )
    overall_diameters = [lesion.overall_diameters for lesion in item.lesions if lesion.overall_diameters]
    if overall := max(overall_diameters, key=lambda diameters: diameters.product_mm2, default=None):
        text += (
            f" The largest enhancing part, with any necrosis that it encloses, measures "
            f"{overall.long_mm:.0f} × {overall.short_mm:.0f} mm."
        )
    measurable_diameters = [
        diameters for lesion in item.lesions for diameters in lesion.foci if diameters.measurable
    ]
    if largest := max(measurable_diameters, key=lambda diameters: diameters.product_mm2, default=None):
        text += (
            f" The largest nodule measurable by RANO is {largest.long_mm:.0f} × {largest.short_mm:.0f} mm."
        )
    else:
        text += " No enhancing nodule is measurable by RANO." if overall else ""
        if diameters := item.lesions[0].flair_diameters:
            subject = "the largest lesion" if lesion_count > 1 else "the whole tumour"
            text += f" On FLAIR {subject} measures {diameters.long_mm:.0f} × {diameters.short_mm:.0f} mm."
    return text


def format_methods(result: Result, item: ResultItem, *, skull_stripped: bool) -> list[str]:
    """Describe how `result` and the measurements in `item` were obtained, in a form suitable for a paper.

    `skull_stripped` tells whether preprocessing applied a brain mask.

    Returns:
        The methods paragraph, followed by its citations and the model's credit line.
    """
    provenance, model = result.origin, result.origin.model
    subject = (
        "The necrotic or non-enhancing core, edema and enhancing tumour were"
        if contains_subregions(result.regions)
        else "The whole tumour was"
    )
    predicate = f"{subject} segmented on" if result.has_tumour else "Tumour was searched for on"
    if model.provenance:
        scan_names = ", ".join(provenance.inputs)
        sentences = [
            f"{predicate} {scan_names} with CFCI Viewer {__version__}, an independent "
            f"implementation of CFCI-Net [1] (model “{model.name}”: {model.provenance})."
        ]
    else:
        sentences = [f"Labels from {model.name} were measured with CFCI Viewer {__version__}."]
    if provenance.transforms:
        sentences.append("The scans were first aligned rigidly.")
    if skull_stripped and model.provenance:
        sentences.append("The skull was stripped with a brain mask.")
    if provenance.settings:
        sentences.append(
            f"Scans were resampled to 1 mm and z-scored, and the mean of "
            f"{provenance.settings.protocol.flips} mirrored passes was taken."
        )
    sentences.append(
        "The labels were corrected by hand."
        if result.is_edited
        else "The labels were not corrected by hand." * bool(model.provenance)
    )
    sentences.append("Volumes are voxel counts times the voxel's size.")
    if result.has_tumour:
        sentences.append(
            "Diameters are the longest axial line and its perpendicular, on the slice with the largest "
            "product. Overall diameters include enclosed necrosis; RANO diameters cross solid tumour only."
        )
    if result.candidates:
        sentences.append(
            "Candidates are findings that a lesion classifier rated more likely false than real."
        )
    if result.estimator:
        sentences.append(
            f"Volume intervals ({formatting.format_coverage(result)}) are conformal, from patients that the "
            f"model had not seen."
        )
    citations = [f"[1] {_PAPER_TITLE}; github.com/CDmm0/CFCI-Net."] if model.provenance else []
    if item.location:
        sentences.append(
            f"Location comes from an affine registration to MNI space, with the tumour masked out, "
            f"and the AAL3 atlas [{len(citations) + 1}]."
        )
        citations.append(f"[{len(citations) + 1}] Rolls et al. 2020, doi:10.1016/j.neuroimage.2019.116189.")
    return [" ".join(filter(None, sentences)), *citations, *filter(None, [model.credit])]
