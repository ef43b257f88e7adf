"""Comparison of results: pairwise Dice, consensus, and model scores over a cohort."""

__lazy_modules__ = ["cfci_core.export.score_files", "cfci_core.measure.summary"]

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path

from cfci_app.controllers.base import Controller, Services
from cfci_app.controllers.results import ResultsController
from cfci_app.jobs import messages
from cfci_app.jobs.client import Job
from cfci_app.model.cohort import CohortRow
from cfci_app.model.signals import Subscription
from cfci_core.cases.result import Result
from cfci_core.errors import CfciError
from cfci_core.export.score_files import write_comparison
from cfci_core.labels import Region, list_scored_regions
from cfci_core.measure.comparison import compute_consensus, compute_dice_between, deduplicate_names
from cfci_core.measure.summary import CaseScores
from cfci_core.models import registry


def _compute_pair_dice(pair: frozenset[Result]) -> dict[Region, float]:
    """Compute the Dice between two results for each scored region that both define."""
    first, second = pair
    return {
        region: compute_dice_between(first, second, region)
        for region in list_scored_regions(first.regions, second.regions)
    }


class ComparisonController(Controller):
    """Controller that compares results with each other and models against reference labels."""

    def __init__(self, services: Services, results: ResultsController) -> None:
        super().__init__(services)
        self.results, self.scores = results, self.workspace.cohort_scores
        self._pairs: set[frozenset[Result]] = set()
        self._subscriptions = (
            Subscription(
                lambda: self.workspace.get_case_signals("result", "compared_items"), self._measure_pairs
            ),
            Subscription(lambda: self.workspace.cohort.get_signals("rows"), self._clear_scores),
        )

    def _measure_pairs(self) -> None:
        """Compute the Dice of each new pair of side-by-side results, and drop pairs no longer shown."""
        items = self.workspace.current.session.side_by_side_items if self.workspace.current else ()
        pairs = set(map(frozenset, combinations({item.result for item in items if item.result}, 2)))
        new_pairs, self._pairs = pairs - self._pairs, pairs

        def store_dice(new_dice: dict[frozenset[Result], dict[Region, float]]) -> None:
            dice_by_pair = {**self.workspace.pair_dice, **new_dice}
            self.workspace.pair_dice = {
                pair: dice for pair, dice in dice_by_pair.items() if pair in self._pairs
            }

        store_dice({})
        if new_pairs:
            self.tasks.run(lambda: {pair: _compute_pair_dice(pair) for pair in new_pairs}, store_dice)

    def add_consensus(self) -> None:
        """Add the consensus of the compared models' results, replacing any unedited consensus column."""
        case_state = self.workspace.current
        results = (
            [item.result for item in case_state.session.compared_items if item.result and item.model]
            if case_state
            else []
        )
        if case_state is None or len(results) < 2:
            self.notifications.show_error("A consensus needs the results of two or more compared models.")
            return

        def on_computed(result: Result) -> None:
            if case_state is self.workspace.current:
                retained_items = [
                    item for item in case_state.session.compared_items if item.model or item.edited
                ]
                case_state.session.compared_items = (
                    *retained_items,
                    self.results.add_result(case_state, "consensus", result),
                )

        self.tasks.run(lambda: compute_consensus(results), on_computed)

    def stop_scoring(self) -> None:
        """Cancel the pending cohort scoring jobs."""
        self.worker.cancel(self)

    def _clear_scores(self) -> None:
        self.stop_scoring()
        self.scores.by_case, self.scores.failures = {}, {}

    def score_cohort(self, models: Sequence[Path], on_started: Callable[[], object]) -> None:
        """Queue background jobs that score each model on each case with reference labels.

        Args:
            models: Paths of at least two model files.
            on_started: Called once the plotting library has been imported.
        """
        settings, labelled_rows = (
            self.workspace.segmentation,
            [row for row in self.workspace.cohort.rows if row.source.label_path],
        )
        if len(models) < 2 or not labelled_rows:
            self.notifications.show_error(
                "Pick two or more models, and open a folder of cases with reference labels."
            )
            return
        self._clear_scores()
        self.scores.models, self.scores.names = (
            tuple(models),
            tuple(deduplicate_names([registry.read_model_name(model) for model in models])),
        )
        self.scores.by_case = {row: {} for row in labelled_rows}
        options = replace(settings.options, allow_missing=True)
        self.worker.submit(
            *(
                Job(
                    messages.Score(row.source, model, settings.device, options),
                    self,
                    partial(self._on_scored, row, model_index),
                    partial(self._on_scoring_error, row.source.name),
                    background=True,
                )
                for row in labelled_rows
                for model_index, model in enumerate(models)
            )
        )
        # Resolve the slow import that the scores dialog needs on a task thread.
        self.tasks.run(lambda: write_comparison, lambda _: on_started())

    def _on_scored(self, row: CohortRow, model_index: int, scores: CaseScores) -> None:
        self.scores.by_case = {**self.scores.by_case, row: {**self.scores.by_case[row], model_index: scores}}

    def _on_scoring_error(self, name: str, error: CfciError) -> None:
        self.scores.failures = {**self.scores.failures, name: str(error)}
