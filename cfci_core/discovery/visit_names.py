"""Parsing of visit names such as `week-6`, `preop` and `tp2`, and the partial order that they imply."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

from cfci_core.discovery.visit_dates import DateRange, extract_date


class Stage(StrEnum):
    """A point in the course of treatment. The value is its normalised word."""

    INITIAL = "initial"
    BASELINE = "baseline"
    BEFORE = "pre"
    AFTER = "post"
    PRE_TREATMENT = "pretreatment"
    POST_TREATMENT = "posttreatment"
    PREOPERATIVE = "preop"
    INTRAOPERATIVE = "intraop"
    POSTOPERATIVE = "postop"
    PRE_RADIOTHERAPY = "prert"
    MID_RADIOTHERAPY = "midrt"
    POST_RADIOTHERAPY = "postrt"
    FOLLOW_UP = "followup"
    RECURRENCE = "recurrence"


_COURSE = (
    *(Stage.PREOPERATIVE, Stage.INTRAOPERATIVE, Stage.POSTOPERATIVE),
    *(Stage.PRE_RADIOTHERAPY, Stage.MID_RADIOTHERAPY, Stage.POST_RADIOTHERAPY),
)
_LATE_STAGES = {Stage.FOLLOW_UP, Stage.RECURRENCE}
_AFTER_STAGES = {Stage.AFTER, Stage.POST_TREATMENT}
TREATED_STAGES = {*_COURSE, *_LATE_STAGES, Stage.POST_TREATMENT} - {
    Stage.PREOPERATIVE,
    Stage.PRE_RADIOTHERAPY,
}
"""The stages that imply treatment even if no earlier visit is present."""
_LATER_STAGES: dict[Stage | None, set[Stage]] = {
    **{stage: {*_COURSE[index + 1 :], *_LATE_STAGES} for index, stage in enumerate(_COURSE)},
    Stage.INITIAL: {*_COURSE[1:], *_AFTER_STAGES, *_LATE_STAGES},
    Stage.PREOPERATIVE: {*_COURSE[1:], *_AFTER_STAGES, *_LATE_STAGES},
    Stage.BEFORE: _AFTER_STAGES | _LATE_STAGES,
    Stage.PRE_TREATMENT: _AFTER_STAGES | _LATE_STAGES,
    Stage.AFTER: _LATE_STAGES,
    Stage.POST_TREATMENT: _LATE_STAGES,
    # A trial's baseline may precede or follow both surgery and radiotherapy.
    Stage.BASELINE: _AFTER_STAGES | _LATE_STAGES,
}
_ORIGIN_STAGES = {Stage.INITIAL, Stage.BASELINE, Stage.PREOPERATIVE, Stage.BEFORE, Stage.PRE_TREATMENT}
"""The stages that precede every positive duration."""
_COUNTDOWN_STAGES = {Stage.PREOPERATIVE, Stage.PRE_RADIOTHERAPY, Stage.PRE_TREATMENT, Stage.BEFORE}
"""The stages whose durations may count backwards, as in `preop-3d`."""
_MAX_POSTOPERATIVE_DAYS = 27

_SURGERY = r"(?:op(?:erati(?:ve|on))?|surg(?:ery|ical)?|resection)"
_RADIOTHERAPY = r"(?:c?rt|srs|radiotherapy|(?:chemo)?radiation)"
_TREATMENT = r"(?:treatment|therapy|tx)"
_PHRASES = tuple(
    (re.compile(rf"(?<![a-z]){pattern.replace(' ', r'[-_. ]?')}"), word)
    for pattern, word in (
        *(
            (f"{prefix} {event}", word + suffix)
            for prefix, word in (("(?:pre|before)", "pre"), ("(?:post|after)", "post"))
            for event, suffix in ((_SURGERY, "op"), (_RADIOTHERAPY, "rt"), (_TREATMENT, "treatment"))
        ),
        (f"intra {_SURGERY}", "intraop"),
        (f"(?:mid|during) {_RADIOTHERAPY}", "midrt"),
        ("follow up", "followup"),
        ("time point", "tp"),
    )
)
_STAGE_WORDS = {stage.value: stage for stage in Stage} | {
    **dict.fromkeys(("fu", "fup"), Stage.FOLLOW_UP),
    **dict.fromkeys(("recurrent", "relapse", "progression"), Stage.RECURRENCE),
    **{"bl": Stage.BASELINE, "diagnosis": Stage.INITIAL, "before": Stage.BEFORE, "after": Stage.AFTER},
}
_UNITS = {
    word: months_and_days
    for words, months_and_days in (
        ("h hr hrs hour hours", (0, 1 / 24)),
        ("d day days", (0, 1)),
        ("w wk wks week weeks", (0, 7)),
        ("m mo mos mth mths month months", (1, 0)),
        ("y yr yrs year years", (12, 0)),
    )
    for word in words.split()
}
_VISIT_COUNTERS = {"tp", "visit", "ses", "session"}
_COUNTERS = _VISIT_COUNTERS | {"t", "v", "scan", "mr", "mri", "exam", "study", "cycle"}
"""Words that number visits. Only those in `_VISIT_COUNTERS` never number patients."""
_ORDINALS = {word: index for index, word in enumerate(("first", "second", "third", "fourth", "fifth"), 1)}
_WORDS = {*_STAGE_WORDS, *_UNITS, *_COUNTERS, *_ORDINALS, "minus", "early"}
_WORD_PATTERN = re.compile("|".join(sorted((word for word in _WORDS if word[1:]), key=len, reverse=True)))
_UNKNOWN_TOKEN = "?"


@dataclass(frozen=True)
class VisitName:
    """What a name states about a visit's time. Each field is None if the name does not state it."""

    date_range: DateRange | None = None
    duration: tuple[float, float] | None = None
    """The time since an origin that the subject's visits share, as (months, days)."""
    stage: Stage | None = None
    counter: tuple[str, int] | None = None
    """A sequence number, with the word that it follows, such as ("tp", 2)."""
    is_unambiguous: bool = False
    """Whether the name consists only of visit terms, which cannot identify a patient instead."""

    @property
    def implies_treatment(self) -> bool:
        """Whether the name denotes a treated or later visit even if no earlier visit is present."""
        word, number = self.counter or ("", 0)
        return self.stage in TREATED_STAGES or (
            self.stage is None and word in _VISIT_COUNTERS and 2 <= number < 100
        )


def _iter_tokens(text: str) -> Iterator[str]:
    """Yield the known words and the numbers of `text`, and `_UNKNOWN_TOKEN` for every other word."""
    for pattern, normalised_word in _PHRASES:
        text = pattern.sub(normalised_word, text)
    for word in re.findall(r"(?:\d\.\d|[^\W_])+", re.sub(r"(?<=[a-z][_ ])-(?=\d)", "minus", text)):
        tokens = [
            token
            for run in re.findall(r"\d+(?:\.\d+)?|\D+", word)
            for token in ([run] if run in _WORDS or run[0].isdecimal() else _WORD_PATTERN.findall(run))
        ]
        is_field_strength = re.fullmatch(r"[\d.]+t", word)
        yield from tokens if "".join(tokens) == word and not is_field_strength else [_UNKNOWN_TOKEN]


def _pop_duration(tokens: list[str]) -> tuple[float, float] | None:
    """Remove the durations from `tokens`, and return their sum as (months, days), or None."""
    terms = []
    while unit := next((token for token in tokens if token in _UNITS), None):
        index = tokens.index(unit)
        previous_token, next_token, second_next_token = (
            ["", *tokens, "", ""][index + offset] for offset in (0, 2, 3)
        )
        # In `002 week 3` the number after the unit applies, and in `1 year 6 months` the one before it.
        is_number_first = previous_token[:1].isdecimal() and (
            not next_token[:1].isdecimal() or second_next_token in _UNITS
        )
        if next_token == "minus" and second_next_token[:1].isdecimal():
            count, span = -float(second_next_token), slice(index, index + 3)
        elif is_number_first:
            count, span = float(previous_token), slice(index - 1, index + 1)
        elif next_token[:1].isdecimal():
            count, span = float(next_token), slice(index, index + 2)
        else:
            tokens[index] = _UNKNOWN_TOKEN
            continue
        terms.append([count * size for size in _UNITS[unit]])
        tokens[span] = ["duration"]
    return (sum(term[0] for term in terms), sum(term[1] for term in terms)) if terms else None


def _find_counter(tokens: list[str]) -> tuple[str, int] | None:
    """Return a number that follows a counter word, else one that begins or ends `tokens`."""
    numbers = {index: int(token) for index, token in enumerate(tokens) if re.fullmatch(r"\d{1,3}", token)}
    numbers |= {index: _ORDINALS[token] for index, token in enumerate(tokens) if token in _ORDINALS}
    for index in sorted(numbers, reverse=True):
        if index and tokens[index - 1] in _COUNTERS:
            return tokens[index - 1], numbers[index]
    if 0 in numbers:
        return "", numbers[0]
    last_index = len(tokens) - 1
    return ("suffix", numbers[last_index]) if last_index in numbers and len(tokens[-1]) != 3 else None


@lru_cache(4096)
def parse_visit_name(name: str) -> VisitName:
    """Return the date, duration, stage and sequence number in `name`, ignoring its other words."""
    date_range, text = extract_date(name.casefold())
    tokens = list(_iter_tokens(text))
    has_unit_word = any(len(token) > 1 for token in tokens if token in _UNITS)  # `M3` may be a patient
    duration = _pop_duration(tokens)
    stages = [_STAGE_WORDS[token] for token in tokens if token in _STAGE_WORDS]
    specific_stages = [stage for stage in stages if stage not in (Stage.BEFORE, Stage.AFTER)]
    stage, counter = (specific_stages or stages or [None])[-1], _find_counter(tokens)
    has_visit_term = (
        (date_range and date_range[0] == date_range[1] and _VISIT_COUNTERS.issuperset(tokens))
        or (stage and "bl" not in tokens)
        or (duration and has_unit_word)
        or (counter and counter[0] in _VISIT_COUNTERS)
    )
    has_other_number = sum(token[0].isdecimal() for token in tokens) > bool(counter)
    is_unambiguous = bool(has_visit_term) and _UNKNOWN_TOKEN not in tokens and not has_other_number
    return VisitName(date_range, duration, stage, counter, is_unambiguous)


def _compare_durations(first: tuple[float, float], second: tuple[float, float]) -> int:
    """Return -1 or 1 if `first` is shorter or longer for months of both 28 and 31 days, else 0."""
    differences = [(first[0] - second[0]) * length + first[1] - second[1] for length in (28, 31)]
    return (min(differences) > 0) - (max(differences) < 0)


def _is_longer_than(name: VisitName, days: float) -> bool:
    return name.duration is not None and _compare_durations(name.duration, (0, days)) > 0


def _precedes_by_date(first: VisitName, second: VisitName) -> bool:
    return bool(first.date_range and second.date_range and first.date_range[1] < second.date_range[0])


def _precedes_by_duration(first: VisitName, second: VisitName) -> bool:
    """Return whether both names count from one origin, and `first` has the shorter duration."""
    stages = {None if name.stage is Stage.FOLLOW_UP else name.stage for name in (first, second)}
    has_common_origin = len(stages) == 1 and stages.isdisjoint(_COUNTDOWN_STAGES)
    return bool(
        has_common_origin
        and first.duration
        and second.duration
        and _compare_durations(first.duration, second.duration) < 0
    )


def _precedes_by_stage(first: VisitName, second: VisitName) -> bool:
    """Return whether the stage of `first` precedes the stage, duration or sequence number of `second`."""
    if _is_longer_than(first, _MAX_POSTOPERATIVE_DAYS) and first.stage not in _COUNTDOWN_STAGES:
        return False  # `postop-6months` may follow `postRT`
    if second.stage in _LATER_STAGES.get(first.stage, ()):
        # `preop-week-40` may be a second operation, after `postop-week-1`.
        return not (second.duration and _is_longer_than(first, _MAX_POSTOPERATIVE_DAYS))
    if first.duration or second.stage not in (None, first.stage) or second.stage in _COUNTDOWN_STAGES:
        return False
    if first.stage in (Stage.INTRAOPERATIVE, Stage.POSTOPERATIVE):
        return _is_longer_than(second, _MAX_POSTOPERATIVE_DAYS)
    if first.stage in (Stage.INITIAL, Stage.BASELINE) and not (second.duration or second.stage):
        return second.counter is not None and second.counter[0] in _COUNTERS and second.counter[1] > 0
    return first.stage in _ORIGIN_STAGES and _is_longer_than(second, 0)


def _precedes_by_counter(first: VisitName, second: VisitName) -> bool:
    """Return whether both names have the same kind of sequence number, and `first` has the lower one."""
    if not (first.counter and second.counter and first.counter[0] == second.counter[0]):
        return False
    # `baseline_01` and `baseline_02` may be two patients.
    is_comparable = first.counter[0] != "suffix" or (
        first.duration == second.duration and not {first.stage, second.stage} <= _ORIGIN_STAGES
    )
    return is_comparable and first.counter[1] < second.counter[1]


def compare_visit_names(first: VisitName, second: VisitName) -> int:
    """Return -1 if `first` is the earlier visit, 1 if it is the later one, and 0 if the names do not say.

    Dates take precedence over durations, and durations over stages and sequence numbers, which must agree.
    """
    for predicates in (
        [_precedes_by_date],
        [_precedes_by_duration],
        [_precedes_by_stage, _precedes_by_counter],
    ):
        is_earlier = any(precedes(first, second) for precedes in predicates)
        is_later = any(precedes(second, first) for precedes in predicates)
        if is_earlier or is_later:
            return is_later - is_earlier
    return 0


def _may_distinguish_patients(visit: VisitName, subject: str) -> bool:
    """Return whether names that differ only in a suffix such as `visit` may belong to different patients.

    Examples are `site1_20200101`, `glioma_preop_01` and `mprage_post`.
    """
    has_patient_number = visit.counter and visit.stage not in (None, Stage.FOLLOW_UP)
    is_contrast_word = visit.stage in (Stage.BEFORE, Stage.AFTER) and not re.search(r"\d", subject)
    return bool(visit.date_range or has_patient_number or is_contrast_word)


def split_visit_suffix(name: str) -> tuple[str, str] | None:
    """Split a case name such as `P01_week-6` into subject and visit; None unless it ends with a visit."""
    for separator in re.finditer(r"(?<=[^\W_])[-_ .]+", name):
        subject, visit = name[: separator.start()], name[separator.end() :]
        parsed = parse_visit_name(visit)
        starts_with_subject_number = parsed.counter and not parsed.counter[0]
        if parsed.is_unambiguous and not starts_with_subject_number:
            return None if _may_distinguish_patients(parsed, subject) else (subject, visit)
    return None
