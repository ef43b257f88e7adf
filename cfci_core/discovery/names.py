"""Tokenisation of file names and series descriptions, and inference of the modality from the tokens."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import dropwhile

from cfci_core.modality import Modality

Tokens = tuple[str, ...]


def _build_token_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_T1 = _build_token_set("t1 t1n mprage mpr bravo spgr fspgr")
_T2 = _build_token_set("t2")
_FLAIR = _build_token_set("flair fla flr fl t2f tirm darkfluid")
_CONTRAST = _build_token_set(
    "c ce cm km mdc gd gad gado gadolinium post pos cont contrast contraste enh enhanced 增强 gadovist "
    "gadavist gadobutrol gadoteridol gadoterate dotarem clariscan magnevist multihance omniscan prohance"
)
_NON_CONTRAST = _build_token_set("pre no non without wo native nativ none before sans sin senza ohne nc 平扫")
_ACQUISITION_SETTINGS = _build_token_set(
    "w wi weighted ax axial axi tra sag sagittal cor coronal 2d 3d se tse fse tfe ffe fs iso spc "
    "sri mni gre fgre fe reg coreg registered frfse blade prop propeller grase fsp fil long "
    "space cube vista dark fluid with mr mri wip fl2d fl3d brain head view to"
)
_SPINE = _build_token_set("spine cspine tspine lspine cervical lumbar thoracic coluna")
_OTHER_SCANS = _SPINE | _build_token_set(
    "dwi adc swi dti asl dsc dce perfusion diffusion trace star t2s t2star t2starw hemo map t1map "
    "t2map localizer localiser scout survey subtraction sub1 tof mip unc prob mapping inv1 inv2 "
    "hemosid hemosidr hemosiderin swan bold angio mra mrv phase ph defacemask inplane inplanet1 inplanet2 "
    "orbit orbits orbitas pituitary sella iac dseg probseg"
)
_GRADIENT_ECHO = _build_token_set("gre fgre ffe fe fl2d epi medic merge")
_DUAL_ECHO = _build_token_set("pd")
_MASKS = _build_token_set(
    "seg segm segs segmentation segmentations label labels mask gt truth roi glistrboost"
)
_VARIANTS = _build_token_set("bias unstripped")
_WEIGHTINGS = _T1 | _T2 | _FLAIR
_REGISTRATION_TOKENS = _build_token_set("to in on onto reg coreg registered aligned")
_KNOWN_TOKENS = (
    _WEIGHTINGS
    | _DUAL_ECHO
    | _CONTRAST
    | _NON_CONTRAST
    | _ACQUISITION_SETTINGS
    | _OTHER_SCANS
    | _MASKS
    | _VARIANTS
)


_VISIT_PATTERN = re.compile(
    r"(19|20)\d{2}([01]\d[0-3]\d)?|(tp|fu|visit|ses|week|month|day|followup|timepoint)\d*"
    r"|baseline|follow|preop|postop"
)
_WITH_AND_WITHOUT_PATTERN = re.compile(
    r"(?i)(?<![^\W_])(w[-_ /&]*w/?o|w/?o[-_ /&]*w|with[-_ ]*(and|&|/)?[-_ ]*without)"
    r"([-_ ]+(contrast|gad))?(?![^\W_])"
)
"""Matches "with and without contrast", which names a whole protocol and does not describe one series."""


@lru_cache(4096)
def _split_known_tokens(text: str) -> Tokens | None:
    """Split concatenated known tokens, such as `t1wpostgad`; return None if any part is unknown."""
    if text in _KNOWN_TOKENS:
        return (text,)
    for end in range(min(len(text) - 1, 12), 0, -1):
        if text[:end] in _KNOWN_TOKENS and (remaining_tokens := _split_known_tokens(text[end:])):
            return (text[:end], *remaining_tokens)
    return None


def _split_known_suffix(token: str) -> list[str] | None:
    """Split a token such as `neuronavT1WGAD` in two, before a weighting and 2 or more known tokens.

    Return None if `token` has no such suffix.
    """
    for match in re.finditer(r"(?i)t[12]", token[:60]):
        if len(_split_known_tokens(token[match.start() : 60].casefold()) or ()) > 2:
            return [part for part in (token[: match.start()], token[match.start() :]) if part]
    return None


def _split_size_suffix(token: str) -> Tokens | None:
    """Split known tokens from a voxel or matrix size, as in `flair2mm` and `t2tse512`; else return None.

    Digits alone count only after a word, because `t2045` and `fl07` are patient codes.
    """
    for match in re.finditer(r"(?=(\d+(?:p\d+)?(mm)?(?:iso)?$))", token):
        tokens = _split_known_tokens(token[: match.start()]) or ()
        names_scan = not _WEIGHTINGS.isdisjoint(tokens) and (len(tokens) > 1 or len(tokens[0]) > 3)
        if tokens and (match[2] or names_scan):
            return (*tokens, match[1])
    return None


def _split_fragment(fragment: str) -> Tokens:
    """Split a lower-case `fragment` into known tokens, a size, and unknown letters around `flair`."""
    if tokens := _split_known_tokens(fragment[:60]) or _split_size_suffix(fragment[:60]):
        return tokens
    prefix, flair, suffix = fragment.partition("flair")
    if not flair:
        return (fragment,)
    return (*(_split_fragment(prefix) if prefix else ()), flair, *(_split_fragment(suffix) if suffix else ()))


def tokenize_name(name: str) -> Tokens:
    """Split a file stem or series description into lower-case tokens.

    Special notations are normalised first: for example, `T2*` to `t2star` and `w/o` to `without`.
    """
    name = re.sub(r"(?i)t2\s*\*", "t2star ", unicodedata.normalize("NFKC", name))
    name = _WITH_AND_WITHOUT_PATTERN.sub(" ", name)
    name = re.sub(r"(?<![^\W_])dT1(?![^\W_])", "subtraction", name)
    name = re.sub(r"(?i)\bw/o\b", "without", name)
    name = re.sub(r"(?i)(t1w?)\+(?![^\W_]|\s+\w)", r"\1 c", name)
    name = re.sub(r"(?i)(?<![^\W_])c-(?![^\W_])", "native", name)
    # Philips prefixes the names of reconstructed series with these letters.
    name = re.sub(r"(?i)(?<![^\W_])[sed]{1,2}(?=t[12]w|flair)", "", name)
    name = re.sub(r"(?i)(reg|flair|t[12](?:w|ce?)?)2(?=flair|t[12])", r"\1 to ", name)
    name = re.sub(r"(?i)(?<=post)(?=\d)", " ", name)  # `post2` is not `pos` and `t2`
    tokens: list[str] = []
    for token in re.findall(r"[^\W_]+", name):
        # Capital letters and digits also mark token boundaries, as in `patient07T1Post`.
        fragments = re.split(r"(?<=[a-z\d])(?=[A-Z])|(?<=\d)(?=t[12]|fla|seg)", token)
        folded_token = token.casefold()[:60]
        is_known = _split_known_tokens(folded_token) or _split_size_suffix(folded_token)
        for fragment in [token] if is_known else _split_known_suffix(token) or fragments:
            tokens += _split_fragment(fragment.casefold())
    return tuple(tokens)


def _remove_registration_target(tokens: Sequence[str]) -> Sequence[str]:
    """Return `tokens` without the scan that the image was registered to, as in `flair_to_t1ce`."""
    for index, token in enumerate(tokens):
        if token in _REGISTRATION_TOKENS and not _WEIGHTINGS.isdisjoint(tokens[index:]):
            if not _WEIGHTINGS.isdisjoint(tokens[:index]):
                return tokens[:index]
            if token in ("to", "onto") and tokens[index + 1] in _WEIGHTINGS:  # `expert_reg_to_flair`
                remaining_tokens = dropwhile(lambda token: token in _CONTRAST | {"w"}, tokens[index + 2 :])
                return (*tokens[:index], *remaining_tokens)
    return tokens


def infer_modality(tokens: Sequence[str]) -> Modality | None:
    """Return the modality that `tokens` denote; None for masks, other sequences and unknown names."""
    if not _MASKS.isdisjoint(tokens) or is_other_scan(tokens):
        return None
    token_set = set(_remove_registration_target(tokens))
    if token_set & _FLAIR or {"dark", "fluid"} <= token_set:
        if "t1" not in token_set:  # a "T1 FLAIR" is T1-weighted
            return Modality.FLAIR
    elif token_set & _T2:
        return None if "t1" in token_set else Modality.T2
    if not token_set & _T1:
        return None
    is_enhanced = token_set & _CONTRAST and not token_set & _NON_CONTRAST
    return Modality.T1CE if is_enhanced else Modality.T1


def is_tumour_mask(tokens: Sequence[str]) -> bool:
    """Return whether `tokens` denote a segmentation other than a brain or head mask."""
    token_set = set(tokens)
    is_brain_mask = token_set & {"brain", "parenchyma", "head", "deface", "defacemask"} and not token_set & {
        "tumor",
        "tumour",
    }
    return bool(token_set & _MASKS) and not is_brain_mask


def is_spine_body_part(body_part: str) -> bool:
    """Return whether the DICOM BodyPartExamined value `body_part` names the spine.

    A value that names part of the head is ignored, because real whole-head scans are tagged ORBIT.
    """
    return not _SPINE.isdisjoint(tokenize_name(body_part))


def is_other_scan(tokens: Sequence[str]) -> bool:
    """Return whether `tokens` denote an unused sequence or body part, such as DWI, T2*, PD or spine."""
    token_set = set(tokens)
    is_t2_star = "t2" in token_set and token_set & _GRADIENT_ECHO and not token_set & _FLAIR
    return bool(token_set & _OTHER_SCANS or is_t2_star or (token_set & _DUAL_ECHO and "t2" not in token_set))


def infer_contrast(tokens: Sequence[str]) -> bool | None:
    """Return whether `tokens` state that contrast agent was used, or None if they do not mention it."""
    return (
        False if not _NON_CONTRAST.isdisjoint(tokens) else True if not _CONTRAST.isdisjoint(tokens) else None
    )


def get_visit_tokens(tokens: Sequence[str]) -> Tokens:
    """Return `tokens` from the first date or time point onwards, which may identify the visit."""
    indices = [index for index, token in enumerate(tokens) if _VISIT_PATTERN.fullmatch(token)]
    return tuple(tokens[indices[0] :]) if indices else ()


def get_contrast_tokens(tokens: Sequence[str]) -> Tokens:
    """Return the `tokens` that state the presence or absence of contrast agent."""
    return tuple(token for token in tokens if token in _CONTRAST | _NON_CONTRAST)


def get_trailing_tokens(tokens: Sequence[str]) -> Tokens:
    """Return the `tokens` after the last known one, such as `smith` in `t1_post_smith`."""
    last_known_index = max(
        (index for index, token in enumerate(tokens) if token in _KNOWN_TOKENS), default=-1
    )
    return tuple(tokens[last_known_index + 1 :])


def is_skull_stripped(tokens: Sequence[str]) -> bool:
    """Return whether the last of `tokens` marks a skull-stripped image."""
    return bool(tokens) and tokens[-1] in ("brain", "bet", "stripped")


def is_variant(tokens: Sequence[str]) -> bool:
    """Return whether `tokens` denote a variant that a data set ships in addition to the primary scan."""
    return not _VARIANTS.isdisjoint(tokens)


def get_subject_tokens(tokens: Sequence[str]) -> Tokens:
    """Return the `tokens` before the first weighting or mask token, which may identify the subject."""
    subject_tokens = []
    for token in tokens:
        if token in _WEIGHTINGS | _MASKS:
            break
        subject_tokens.append(token)
    return tuple(subject_tokens)


def strip_acquisition_tokens(tokens: Sequence[str]) -> Tokens:
    """Remove trailing `tokens` that describe the acquisition, such as `ax 3d` in `patient 7 ax 3d`."""
    tokens = tuple(tokens)
    while tokens and tokens[-1] in _ACQUISITION_SETTINGS | _CONTRAST | _NON_CONTRAST:
        tokens = tokens[:-1]
    return tokens
