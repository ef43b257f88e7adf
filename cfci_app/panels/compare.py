"""The Compare tab, which selects the models to compare, and the table of their results."""

__lazy_modules__ = ["cfci_app.panels.cohort_comparison"]

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QListWidget, QListWidgetItem, QWidget

from cfci_app import dialogs
from cfci_app.controllers.application import Controllers
from cfci_app.controllers.segmentation import MAX_COMPARED_MODELS
from cfci_app.model.display import Layout, Plane
from cfci_app.model.signals import Subscription
from cfci_app.panels.cohort_comparison import CohortComparisonDialog
from cfci_app.panels.display import OverlayControls
from cfci_app.panels.segment import list_known_models
from cfci_app.render.comparison import format_comparison_caption, format_comparison_table
from cfci_app.widgets import (
    TextTable,
    ValueComboBox,
    create_button,
    create_form,
    create_label,
    create_row,
    set_label_text,
    stack_vertically,
)
from cfci_core.models import registry
from cfci_core.network.variants import ABLATION_TABLES

_ABLATION_TITLES = {"3": "SCFF and MFCI", "4": "MFCI's two parts"}
_CheckState = Qt.CheckState


class ComparePanel(QWidget):
    """Model selection, and the layout and overlay settings of a comparison."""

    def __init__(self, controllers: Controllers, actions: Mapping[str, QAction]) -> None:
        super().__init__()
        self.controllers, self.workspace = controllers, controllers.workspace
        self.model_paths: list[Path] = []
        self.model_list = QListWidget()
        self.model_list.setFixedHeight(9 * self.fontMetrics().height())
        self.model_list.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.ablation_buttons = {
            table_number: create_button(text, partial(self._compare_ablation_models, table_number))
            for table_number, text in _ABLATION_TITLES.items()
        }
        for table_number, ablation_button in self.ablation_buttons.items():
            ablation_button.setToolTip(f"The bundled models for the rows of the paper's Table {table_number}")
        self.compare_button = create_button(
            "Compare", lambda: controllers.segmentation.compare_models(self.selected_paths), "primary"
        )
        self.consensus_button = create_button("Consensus", controllers.comparison.add_consensus)
        self.cohort_button = create_button("Over all cases…", self.score_cohort)
        layout_options: list[tuple[str, object]] = [
            (plane.name.capitalize(), (Layout.COMPARE_ONE, plane)) for plane in Plane
        ]
        layout_options += [(layout, (layout, None)) for layout in (Layout.COMPARE_THREE, Layout.COMPARE_3D)]
        self.layout_selector = ValueComboBox(self._on_layout_selected, layout_options)
        self.overlay_controls = OverlayControls(controllers)
        stack_vertically(
            self,
            create_label("What does each part add?", "headline"),
            create_row(*self.ablation_buttons.values()),
            create_button("Hide each scan, and hold SCFF at one half", actions["probe"].trigger),
            create_label("Or tick two to six models", "section"),
            self.model_list,
            create_row(
                self.compare_button,
                self.consensus_button,
                create_button("Runs…", self._compare_models_in_directory),
                create_button("File…", actions["model"].trigger),
            ),
            create_form(("Show", self.layout_selector)),
            self.overlay_controls,
            create_row(
                create_button("Largest disagreement", actions["disagreement"].trigger), self.cohort_button
            ),
            create_row(
                create_button("Add row to figure", actions["figure_row"].trigger),
                create_button("Figure…", actions["figure_preview"].trigger),
            ),
        )
        self._models_subscription = Subscription(
            lambda: self.workspace.segmentation.get_signals("model", "user_models"), self._add_known_models
        )
        self._layout_subscription = Subscription(
            lambda: self.workspace.display.get_signals("layout", "plane"), self._update_layout_selector
        )
        self._add_known_models()

    @property
    def selected_paths(self) -> list[Path]:
        """The paths of the checked models."""
        return [
            path
            for index, path in enumerate(self.model_paths)
            if self.model_list.item(index).checkState() == _CheckState.Checked
        ]

    def _add_model(self, name: str, path: Path) -> None:
        if path not in self.model_paths:
            self.model_paths.append(path)
            QListWidgetItem(name, self.model_list).setCheckState(_CheckState.Unchecked)

    def _add_known_models(self) -> None:
        for name, path in list_known_models(self.workspace.segmentation):
            self._add_model(name, path)

    def select_models(self, paths: Sequence[Path]) -> None:
        """Check exactly the models in `paths`, adding any that are not listed yet."""
        for path in paths:
            self._add_model(registry.read_model_name(path), path)
        for index, path in enumerate(self.model_paths):
            self.model_list.item(index).setCheckState(
                _CheckState.Checked if path in paths else _CheckState.Unchecked
            )

    def _start_comparison(self, paths: Sequence[Path]) -> None:
        self.select_models(paths)
        self.controllers.segmentation.compare_models(paths)

    def score_cohort(self) -> None:
        """Start scoring the checked models on all cases, and open the dialog that shows the scores."""

        def show_dialog() -> None:
            CohortComparisonDialog(self.controllers, self.window()).show()

        self.controllers.comparison.score_cohort(self.selected_paths, show_dialog)

    def _compare_ablation_models(self, table_number: str) -> None:
        """Compare the bundled models for the rows of the paper's table `table_number`."""
        self._start_comparison(
            [registry.locate_model(f"ablation-{variant}") for variant in ABLATION_TABLES[table_number]]
        )

    def _compare_models_in_directory(self) -> None:
        if directory := dialogs.ask_directory(self, "The output folder of cfci ablate"):
            paths = registry.find_model_files(directory)
            if len(paths) > MAX_COMPARED_MODELS:
                self.select_models(paths)
                self.controllers.notifications.show_status(
                    f"That folder holds {len(paths)} models. Untick all but {MAX_COMPARED_MODELS}."
                )
            else:
                self._start_comparison(paths)

    def _on_layout_selected(self, layout_and_plane: tuple[Layout, Plane | None]) -> None:
        self.controllers.viewing.set_layout(layout_and_plane[0])
        self.controllers.viewing.update_settings(
            plane=self.workspace.display.plane if layout_and_plane[1] is None else layout_and_plane[1]
        )

    def _update_layout_selector(self) -> None:
        display = self.workspace.display
        self.layout_selector.select_value(
            (display.layout, display.plane if display.layout is Layout.COMPARE_ONE else None)
        )


class ComparisonTable(TextTable):
    """The statistics and scores of the compared results. Clicking a row displays that result."""

    def __init__(self, controllers: Controllers) -> None:
        super().__init__()
        self.controllers, self.workspace = controllers, controllers.workspace
        self.cellClicked.connect(self._on_row_clicked)
        self.caption = create_label("", "quiet", wrap=True)
        self.caption.setContentsMargins(6, 0, 6, 3)
        workspace_signals = [
            *self.workspace.display.get_signals("layout", "region"),
            self.workspace.events.pair_dice,
        ]
        case_fields = ("compared_items", "result", "error", "statistics", "scores")
        self._subscription = Subscription(
            lambda: [*workspace_signals, *self.workspace.get_case_signals(*case_fields)], self.refresh
        )
        self.refresh()

    def _on_row_clicked(self, row_index: int) -> None:
        if case_state := self.workspace.current:
            self.controllers.results.select(case_state, case_state.session.side_by_side_items[row_index])

    def refresh(self) -> None:
        """Update the table and its caption, or hide both if the layout is not a comparison."""
        case_state, display = self.workspace.current, self.workspace.display
        if case_state and display.layout.is_comparison:
            self.set_contents(*format_comparison_table(self.workspace, case_state, display.region))
            set_label_text(self.caption, format_comparison_caption(case_state))
        else:
            self.set_contents((), ())
            self.caption.hide()
