"""Grouping of a directory's images into patients and modalities by file name."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from cfci_core.cases.case_files import CaseFiles
from cfci_core.discovery import names
from cfci_core.discovery.names import Tokens
from cfci_core.discovery.ranking import select_sources
from cfci_core.io.images import ImageFile, ImageSource
from cfci_core.labels import CONVENTION_MAPPINGS, Convention
from cfci_core.modality import Modality

_BIDS_PATTERN = re.compile(r"(?i)(sub-[^\W_]+)(?:_(ses-[^\W_]+))?((?:_[a-z]+-[^\W_]+)*)_(T[12][^\W_]*|FLAIR)")
_CONVENTION_BY_SUFFIXES = {
    # Keys are the stem suffixes of the T1ce scan and of the mask in a public data set.
    (r"-t1c", r"-seg"): Convention.BRATS2023,
    (r"_t1ce", r"_segm?|_segmentations"): Convention.BRATS2020,
    (r"_t1gd", r"_segm|_glistrboost(_manuallycorrected)?"): Convention.BRATS2020,
    (r"_t1c", r"_tumor_segmentation"): Convention.BRATS2020,
}
SourcesByModality = dict[Modality, tuple[ImageSource, ...]]


@dataclass(frozen=True)
class ParsedImageName:
    """An image whose name is split into a subject part and a scan part."""

    image: ImageFile
    subject_tokens: Tokens
    """The leading tokens, which identify the subject."""
    scan_tokens: Tokens
    """The remaining tokens, which describe the scan."""
    trailing_subject_tokens: Tokens = ()
    """The end of `scan_tokens`, if it also identifies the subject."""

    @property
    def modality(self) -> Modality | None:
        """The modality that `scan_tokens` denote, if any."""
        return names.infer_modality(self.scan_tokens)


def parse_image_names(images: list[ImageFile], directory: Path) -> list[ParsedImageName]:
    """Split each image's name into subject tokens and scan tokens.

    A subject's name may itself contain `t1`, so it is taken to be the longest prefix that different
    modalities follow in different files. BIDS names are parsed by their entities.

    Args:
        images: The images of one directory.
        directory: That directory. Its name is a candidate for the subject prefix.
    """
    tokens_by_image = {image: names.tokenize_name(image.stem) for image in images}
    modalities_by_prefix: dict[Tokens, set[Modality | None]] = defaultdict(lambda: {None})
    for tokens in tokens_by_image.values():
        for prefix_length in range(1, len(tokens)):
            modalities_by_prefix[tokens[:prefix_length]].add(names.infer_modality(tokens[prefix_length:]))
    directory_tokens = names.tokenize_name(directory.name)
    parsed_names = []
    for image, tokens in tokens_by_image.items():
        if bids_match := _BIDS_PATTERN.fullmatch(image.stem):
            entities = dict(entity.lower().split("-") for entity in bids_match[3].split("_")[1:])
            contrast_tokens = names.get_contrast_tokens(
                names.tokenize_name(entities.get("ce") or entities.get("acq", ""))
            )
            contrast_tokens = contrast_tokens or (("ce",) if "ce" in entities else ())
            contrast_tokens += ("phase",) if entities.get("part", "mag") != "mag" else ()
            subject_tokens: Tokens = (bids_match[1].lower(), (bids_match[2] or "").lower())
            parsed_names.append(
                ParsedImageName(image, subject_tokens, names.tokenize_name(bids_match[4]) + contrast_tokens)
            )
            continue
        prefix_lengths = [
            prefix_length
            for prefix_length in range(1, len(tokens) + 1)
            if len(modalities_by_prefix[tokens[:prefix_length]]) > 2
        ]
        if tokens[: len(directory_tokens)] == directory_tokens != tokens and names.infer_modality(
            tokens[len(directory_tokens) :]
        ):
            prefix_lengths.append(len(directory_tokens))
        prefix_length = max(prefix_lengths, default=0)
        if (
            not {Modality.T1, Modality.T1CE} <= modalities_by_prefix[tokens[:prefix_length]]
        ):  # `post T1`, `post FLAIR`
            prefix_length = len(names.strip_acquisition_tokens(tokens[:prefix_length]))
        subject_tokens = (
            tokens[:prefix_length]
            if prefix_length
            else names.strip_acquisition_tokens(names.get_subject_tokens(tokens))
        )
        parsed_names.append(ParsedImageName(image, subject_tokens, tokens[prefix_length:]))
    return parsed_names


def _get_modalities(group: list[ParsedImageName]) -> set[Modality]:
    return {item.modality for item in group if item.modality}


def _group_by_subject_prefix(parsed_names: list[ParsedImageName]) -> list[list[ParsedImageName]]:
    """Group images by subject prefix, merging incomplete groups into one with a related prefix."""
    items_by_prefix: dict[Tokens, list[ParsedImageName]] = defaultdict(list)
    for item in parsed_names:
        items_by_prefix[item.subject_tokens].append(item)
    groups = {prefix: items for prefix, items in items_by_prefix.items() if len(_get_modalities(items)) > 1}
    if not groups:  # the prefixes are series numbers or similar, not subjects
        return [parsed_names]
    for prefix, items in sorted(items_by_prefix.items(), key=lambda entry: -len(entry[0])):
        longer_prefixes = [
            other_prefix for other_prefix in groups if other_prefix[: len(prefix)] == prefix != other_prefix
        ]
        shorter_prefixes = [prefix[:end] for end in range(len(prefix) - 1, -1, -1) if prefix[:end] in groups]
        target_prefix = next(
            iter(shorter_prefixes), longer_prefixes[0] if len(longer_prefixes) == 1 else None
        )
        if target_prefix is None and not _get_modalities(items) and len(groups) == 1:
            target_prefix = next(iter(groups))
        is_separate_subject = (
            prefix in groups
            and target_prefix is not None
            and _get_modalities(items) & _get_modalities(groups[target_prefix])
        )
        if target_prefix is not None and not is_separate_subject:
            groups[target_prefix] = groups[target_prefix] + groups.pop(prefix, items)
        elif _get_modalities(items):
            groups.setdefault(prefix, items)
    return list(groups.values())


def _split_by_subject_suffix(group: list[ParsedImageName]) -> list[list[ParsedImageName]]:
    """Split `group` if its names end with the subject, as `t1_smith` and `t1_jones` do."""
    items_by_suffix: dict[Tokens, list[ParsedImageName]] = defaultdict(list)
    for item in group:
        items_by_suffix[names.get_trailing_tokens(item.scan_tokens)].append(item)
    scan_groups = {suffix: items for suffix, items in items_by_suffix.items() if _get_modalities(items)}
    if len(scan_groups) < 2 or any(len(_get_modalities(items)) < 3 for items in scan_groups.values()):
        return [group]
    return [
        [replace(item, trailing_subject_tokens=suffix) for item in items]
        for suffix, items in scan_groups.items()
    ]


def _strip_common_suffix(group: list[ParsedImageName]) -> list[ParsedImageName]:
    """Remove trailing tokens that all scans share, such as `pre_op` or `no_skull`.

    They would otherwise be misread as describing the contrast agent.
    """
    while len(_get_modalities(group)) > 2:
        scan_names = [item.scan_tokens for item in group if item.modality]
        if len({tokens[-1] for tokens in scan_names}) > 1 or not all(
            names.infer_modality(tokens[:-1]) for tokens in scan_names
        ):
            break
        group = [
            replace(item, scan_tokens=item.scan_tokens[:-1]) if item.modality else item for item in group
        ]
    return group


def _find_tumour_mask(group: list[ParsedImageName], directory: Path) -> ImageFile | None:
    """Return the group's tumour mask, preferring a corrected one; None if there is none or several."""
    masks = [item.image for item in group if names.is_tumour_mask(item.scan_tokens)]
    if not masks and len(directory.parents) > 1:  # UPenn-GBM stores masks in a separate directory
        upenn_path = directory.parents[1] / "images_segm" / f"{directory.name}_segm.nii.gz"
        masks = [ImageFile(upenn_path)] if upenn_path.is_file() else []
    masks = [mask for mask in masks if "corrected" in mask.stem.lower()] or masks
    return masks[0] if len(masks) == 1 else None


def _infer_convention(scan_stems: list[str], mask_stem: str) -> Convention | None:
    """Return the label convention that the file names imply, or None."""
    if re.search(r"(?i)(?<![^\W_])(wt|whole[\W_]?tumou?r)[\W_]?(mask|seg\w*)$", mask_stem):
        return Convention.WHOLE_TUMOUR
    if re.match(r"(?i)BraTS-PED", mask_stem):
        return Convention.BRATS_PED
    for (scan_suffix, mask_suffix), convention in _CONVENTION_BY_SUFFIXES.items():
        if re.search(f"(?i)({mask_suffix})$", mask_stem) and any(
            re.search(f"(?i){scan_suffix}$", scan_stem) for scan_stem in scan_stems
        ):
            return convention
    return None


def _extract_subject_name(item: ParsedImageName) -> str:
    """Return the subject's name as it is spelled in the file name."""
    stem = item.image.stem
    if item.trailing_subject_tokens:
        start = next(
            (
                index
                for index in range(len(stem))
                if names.tokenize_name(stem[index:]) == item.trailing_subject_tokens
            ),
            0,
        )
        return (
            stem[start:].lstrip("_-. ")
            if not item.subject_tokens
            else f"{_extract_subject_name(replace(item, trailing_subject_tokens=()))}{stem[start:]}"
        )
    end = next(
        (
            index
            for index in range(len(stem), 0, -1)
            if names.tokenize_name(stem[:index]) == item.subject_tokens
        ),
        None,
    )
    return stem[:end].rstrip("_-. ") or stem


def _select_candidates(
    group: list[ParsedImageName],
) -> tuple[SourcesByModality, dict[Modality, str], SourcesByModality]:
    """Return the `candidates`, `selection_reasons` and `conflicting_sources` of a `CaseFiles`.

    A modality keeps only its best image, unless its images appear to be from different visits. It then keeps
    all of them, for the user to select.
    """
    sources_by_modality, ambiguous_sources = {}, {}
    for modality in _get_modalities(group):
        matches = [item for item in group if item.modality is modality]
        matches = sorted(
            [item for item in matches if not names.is_variant(item.scan_tokens)] or matches,
            key=lambda item: (not names.is_skull_stripped(item.scan_tokens), len(item.scan_tokens)),
        )
        sources_by_modality[modality] = images = tuple[ImageSource, ...](item.image for item in matches)
        if len({names.get_visit_tokens((*item.subject_tokens, *item.scan_tokens)) for item in matches}) > 1:
            ambiguous_sources[modality] = images
    candidates, reasons = select_sources(
        {
            modality: images
            for modality, images in sources_by_modality.items()
            if modality not in ambiguous_sources
        }
    )
    conflicting_sources = {
        modality: images
        for modality, images in sources_by_modality.items()
        if len(images) > 1 and modality in candidates and len(sources_by_modality) < len(Modality)
    }
    return candidates | ambiguous_sources, reasons, conflicting_sources


def group_into_cases(parsed_names: list[ParsedImageName], directory: Path) -> list[CaseFiles]:
    """Build one case for each subject among `parsed_names`, the images of `directory`.

    A single case is named after `directory`, unless its files have BIDS names.
    """
    subject_groups = [
        subgroup
        for group in _group_by_subject_prefix(parsed_names)
        for subgroup in _split_by_subject_suffix(group)
    ]
    groups = [_strip_common_suffix(group) for group in subject_groups if _get_modalities(group)]
    cases = []
    for group in groups:
        candidates, reasons, conflicting_sources = _select_candidates(group)
        first_scan = next(item for item in group if item.modality)
        name, details = directory.name if len(groups) == 1 else _extract_subject_name(first_scan), {}
        if bids_match := _BIDS_PATTERN.fullmatch(first_scan.image.stem):
            name = "_".join(filter(None, bids_match.group(1, 2)))
            details = {"subject": bids_match[1], "time_point": bids_match[2] or ""}
        mask = _find_tumour_mask(group, directory)
        convention = mask and _infer_convention([item.image.stem for item in group], mask.stem)
        cases.append(
            CaseFiles(
                name,
                directory,
                candidates,
                other_sources=tuple(
                    item.image for item in group if not names.is_tumour_mask(item.scan_tokens)
                ),
                label_path=mask.path if mask else None,
                label_mapping=CONVENTION_MAPPINGS[convention] if convention else None,
                selection_reasons=reasons,
                needs_classification=bool(conflicting_sources),
                details=details,
                conflicting_sources=conflicting_sources,
            )
        )
    return cases
