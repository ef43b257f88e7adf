"""Target lesions: their selection at the baseline, and their diameters at every later visit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cfci_core.cases.annotations import DiameterKind
from cfci_core.errors import CfciError
from cfci_core.geometry import Point
from cfci_core.labels import Region
from cfci_core.measure.tracking import (
    MIN_LESION_ML,
    Component,
    LocatedLesion,
    PointCloud,
    TrackedVisit,
    trace_component,
)
from cfci_core.schema import Schema

MAX_TARGET_COUNT = 3
_CONTACT_DISTANCE_MM = 1.5
DiameterMethod = Literal["RANO", "overall", "FLAIR"]
_DIAMETER_KINDS: dict[DiameterMethod, DiameterKind] = {
    "RANO": DiameterKind.RANO,
    "overall": DiameterKind.OVERALL,
    "FLAIR": DiameterKind.FLAIR,
}


class TargetMeasurement(Schema):
    """One target at one visit, as defined in docs/follow-up.md."""

    names: tuple[str, ...]
    """The target's name at the baseline; several if targets have merged."""
    region: Region
    method: DiameterMethod
    diameters_mm: tuple[tuple[float, float], ...]
    """The long and short diameter of each fragment; empty if the target has disappeared."""
    product_mm2: float


@dataclass(frozen=True, eq=False)
class TracedTargets:
    """The targets at one visit."""

    measurements: tuple[TargetMeasurement, ...] = ()
    components: tuple[Component, ...] = ()

    def sum_products(self, region: Region) -> float | None:
        """Return the sum of products, in mm², over the targets of `region`, or None if there are none."""
        products = [target.product_mm2 for target in self.measurements if target.region is region]
        return round(sum(products), 1) if products else None


def _find_lesion(lesions: Sequence[LocatedLesion], target: str | Point) -> LocatedLesion:
    """Return the lesion with the name `target`, or the lesion at that point.

    Raises:
        CfciError: There is no such lesion.
    """
    if isinstance(target, str):
        matches = [lesion for lesion in lesions if lesion.record.name == target]
    else:
        matches = [
            lesion for lesion in lesions if lesion.cloud.is_near(PointCloud(np.array([target], float)))
        ]
        matches.sort(key=lambda lesion: np.linalg.norm(lesion.cloud.points - target, axis=1).min())
    if not matches:
        description = (
            target if isinstance(target, str) else f"at ({', '.join(f'{x:.0f}' for x in target)}) mm"
        )
        names = ", ".join(lesion.record.name for lesion in lesions) or "none"
        raise CfciError(f"The baseline has no lesion {description} to use as a target. Its lesions: {names}.")
    return matches[0]


def select_targets(
    baseline: TrackedVisit, requested: Sequence[str | Point] | None, *, is_enhancing: bool
) -> dict[str, Component]:
    """Return the component to measure for each target, by lesion name.

    Args:
        baseline: The visit at which targets are fixed.
        requested: Lesion names or points. None selects the measurable lesions with the largest products.
        is_enhancing: Whether the tumour enhances. If not, every target is measured as its WT component.

    Raises:
        CfciError: A requested lesion does not exist, or there are more than `MAX_TARGET_COUNT`.
    """
    lesions = (
        baseline.lesions if requested is None else [_find_lesion(baseline.lesions, key) for key in requested]
    )
    names: dict[Component, str] = {}
    for lesion in lesions:
        names.setdefault(lesion.component if is_enhancing else lesion.wt_component, lesion.record.name)
    components = list(names)
    if requested is None:
        region = Region.ET if is_enhancing else Region.WT
        components = sorted(
            (item for item in components if item.region is region and item.measure_diameters().measurable),
            key=lambda component: -component.measure_diameters().product_mm2,
        )[:MAX_TARGET_COUNT]
    if len(components) > MAX_TARGET_COUNT:
        raise CfciError(
            f"At most {MAX_TARGET_COUNT} lesions can be targets, but got {', '.join(names.values())}."
        )
    return {name: component for component, name in names.items() if component in components}


def _trace_target(target: Component, visits: Sequence[TrackedVisit]) -> list[list[Component] | None]:
    """Return the fragments of `target` at each of `visits`, which start with the baseline.

    Components below the size of a lesion count only if nothing larger remains, and then only the largest.
    """
    neighbours = [
        lesion.component if target.region is Region.ET else lesion.wt_component
        for lesion in visits[0].lesions
    ]
    neighbours = [other for other in neighbours if other is not target and other.region is target.region]

    def belongs_to_neighbour(component: Component) -> bool:
        return not component.cloud.is_near(target.cloud, _CONTACT_DISTANCE_MM) and any(
            component.cloud.is_near(neighbour.cloud, _CONTACT_DISTANCE_MM) for neighbour in neighbours
        )

    def select_fragments(matches: list[Component]) -> list[Component]:
        matches = [match for match in matches if not belongs_to_neighbour(match)]
        matches.sort(key=lambda match: -match.volume_ml)
        return [match for match in matches if match.volume_ml >= MIN_LESION_ML[target.region]] or matches[:1]

    return [
        [target],
        *(matches and select_fragments(matches) for matches in trace_component(target, visits[1:])),
    ]


def is_rim(component: Component) -> bool:
    """Return whether an ET `component` is large enough to be measurable, but has no solid part that is."""
    return (
        not component.measure_diameters().measurable
        and component.measure_diameters(DiameterKind.OVERALL).measurable
    )


def _group_merged_targets(
    fragments_by_name: Mapping[str, Sequence[Component]],
) -> list[tuple[list[str], list[Component]]]:
    """Return (names, fragments) for each group of targets that share a fragment, so that each counts once."""
    groups: list[tuple[list[str], list[Component]]] = []
    for name, fragments in fragments_by_name.items():
        merged = [group for group in groups if set(group[1]) & set(fragments)]
        groups = [group for group in groups if group not in merged]
        names = [*(other for group in merged for other in group[0]), name]
        groups.append(
            (names, list(dict.fromkeys([*(item for group in merged for item in group[1]), *fragments])))
        )
    return groups


def measure_targets(targets: Mapping[str, Component], visits: Sequence[TrackedVisit]) -> list[TracedTargets]:
    """Measure `targets` at each of `visits`, which start with the baseline.

    RANO's diameters of a rim span only its thickness, so their change would be meaningless. If an ET target
    is a rim at any visit, all ET targets are therefore measured by their overall diameters at every visit.
    """
    traces = {name: _trace_target(target, visits) for name, target in targets.items()}
    has_rim = any(
        fragments and fragments[0].region is Region.ET and is_rim(fragments[0])
        for trace in traces.values()
        for fragments in trace
    )
    methods: dict[Region, DiameterMethod] = {Region.ET: "overall" if has_rim else "RANO", Region.WT: "FLAIR"}
    traced_visits = []
    for index in range(len(visits)):
        groups = _group_merged_targets(
            {name: fragments for name, trace in traces.items() if (fragments := trace[index]) is not None}
        )
        measurements = []
        for names, fragments in groups:
            region = targets[names[0]].region
            pairs = [fragment.measure_diameters(_DIAMETER_KINDS[methods[region]]) for fragment in fragments]
            measurements.append(
                TargetMeasurement(
                    names=tuple(names),
                    region=region,
                    method=methods[region],
                    diameters_mm=tuple((round(pair.long_mm, 1), round(pair.short_mm, 1)) for pair in pairs),
                    product_mm2=round(sum(pair.product_mm2 for pair in pairs), 1),
                )
            )
        components = tuple(fragment for _, fragments in groups for fragment in fragments)
        traced_visits.append(TracedTargets(tuple(measurements), components))
    return traced_visits
