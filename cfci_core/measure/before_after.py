"""Dice of the same cases before and after fine-tuning or a user's corrections."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cfci_core.labels import SCORED_REGIONS, Region
from cfci_core.measure.comparison import Table
from cfci_core.measure.summary import CaseScores


def _get_dice(case: CaseScores | None, region: Region) -> float:
    """Return the Dice of `region`, or NaN if it was not scored or is ET and the reference has none."""
    score = case.regions.get(region) if case else None
    return score.dice if score and (score.reference_ml or region is not Region.ET) else np.nan


@dataclass(frozen=True)
class BeforeAfterScores:
    """Paired scores of the same cases, in the same order."""

    before: list[CaseScores | None]
    """None for a case that had no earlier result."""
    after: list[CaseScores]

    def to_rows(self) -> list[dict[str, Any]]:
        """Return a CSV row for each case."""
        return [
            {"case": after.name, "seen_before": before and before.trained_on}
            | {
                f"{region}_dice_{stage}": _get_dice(case, region)
                for region in SCORED_REGIONS
                for stage, case in (("before", before), ("after", after))
            }
            for before, after in zip(self.before, self.after, strict=True)
        ]

    def format_table(self) -> Table:
        """Return a display table. Its last row is the mean over the cases that have both scores."""
        regions = [region for region in SCORED_REGIONS if any(region in case.regions for case in self.after)]
        pairs = list(zip(self.before, self.after, strict=True))
        values = np.ma.masked_invalid(
            [[[_get_dice(case, region) for case in pair] for region in regions] for pair in pairs]
        )
        means = np.ma.masked_where(
            np.ma.getmaskarray(values).any(2, keepdims=True).repeat(2, 2), values
        ).mean(0)
        names = [f"{after.name} *" if before and before.trained_on else after.name for before, after in pairs]
        return ["Dice", *(f"{region} {stage}" for region in regions for stage in ("before", "after"))], [
            [name, *("–" if dice is None else f"{dice:.3f}" for dice in cells.ravel().tolist())]
            for name, cells in zip([*names, "Mean"], [*values, means], strict=True)
        ]

    @property
    def caption(self) -> str:
        """The footnote that explains the asterisk on training cases, or "" if there are none."""
        has_training_case = any(case and case.trained_on for case in self.before)
        return (
            "* The starting model was trained on this case, which flatters it." if has_training_case else ""
        )
