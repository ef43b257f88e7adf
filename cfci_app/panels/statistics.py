"""The Results tab: statistics of the displayed result."""

from collections.abc import Mapping, Sequence

from PySide6.QtGui import QAction
from PySide6.QtWidgets import QSizePolicy, QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.model.result_item import ResultItem
from cfci_app.model.signals import Subscription
from cfci_app.panels.candidates import CandidateList
from cfci_app.panels.images import ImageStatisticsPanel
from cfci_app.render import formatting
from cfci_app.render.findings import list_warnings
from cfci_app.widgets import (
    TextTable,
    ValueComboBox,
    create_button,
    create_checkbox,
    create_colour_icon,
    create_label,
    create_row,
    set_label_text,
    stack_vertically,
)
from cfci_core.export.record import Status
from cfci_core.geometry import Point
from cfci_core.labels import DISPLAY_NAMES, REGION_LABELS, SCORED_REGIONS, Label, Region

_MAX_LISTED_LESIONS = 50
_HEADER_TOOLTIPS = (
    "Region",
    "Volume in millilitres",
    "An interval that held the experts' volume for that share of unseen patients",
    "Confidence: the mean probability of the region's voxels",
    "The share of its voxels with a probability under 0.8",
    "The Dice that it is expected to score against an expert",
    "The patient's side that holds at least 80% of it",
)


class StatisticsPanel(QWidget):
    """The volumes, confidence, lesions, location, reference scores and warnings of the displayed result."""

    def __init__(self, controllers: Controllers, actions: Mapping[str, QAction]) -> None:
        super().__init__()
        self.controllers, self.workspace = controllers, controllers.workspace
        self.result_selector = ValueComboBox(self._on_result_selected)
        self.result_selector.setAccessibleName("Result on screen")
        self.accepted_checkbox = create_checkbox("Accepted", controllers.results.set_accepted)
        self.make_primary_button = create_button(
            "Only on view. Make this the case's result", actions["make_primary"].trigger
        )
        self.headline_label = create_label("", "headline", wrap=True)
        self.region_table, self.reference_table, self.lesion_table = TextTable(6), TextTable(), TextTable(6)
        self.location_label, self.lesion_notes_label = (
            create_label("", wrap=True),
            create_label("", "quiet", wrap=True),
        )
        self.candidate_list = CandidateList(controllers)
        self.image_statistics = ImageStatisticsPanel(controllers)
        self._lesion_positions: list[Point] = []
        self.lesion_table.cellClicked.connect(self._go_to_lesion)
        self.warnings_label, self.caveats_label = (
            create_label("", "warning", wrap=True),
            create_label("", "quiet", wrap=True),
        )
        self.export_button = create_button("Export labels…", actions["export_labels"].trigger)
        self._result_row = create_row(create_label("Result"), self.result_selector, self.accepted_checkbox)
        self.result_selector.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self._export_row = create_row(self.export_button, create_button("Report…", actions["report"].trigger))
        stack_vertically(
            self,
            self._result_row,
            self.make_primary_button,
            self.headline_label,
            self.warnings_label,
            self.location_label,
            self.candidate_list,
            self.region_table,
            self.lesion_table,
            self.lesion_notes_label,
            self.reference_table,
            self.image_statistics,
            self.caveats_label,
            self._export_row,
        )
        case_fields = ("displayed_item", "review", "result", "statistics", "lesions", "scores", "location")
        palette_signal = self.workspace.display.events.colour_blind
        self._subscription = Subscription(
            lambda: [palette_signal, *self.workspace.get_case_signals(*case_fields)], self.refresh
        )
        self.refresh()

    def _on_result_selected(self, result_item: ResultItem) -> None:
        if case_state := self.workspace.current:
            self.controllers.results.select(case_state, result_item)

    def _go_to_lesion(self, row_index: int) -> None:
        if case_state := self.workspace.current:
            self.controllers.viewing.move_to_point(case_state, self._lesion_positions[row_index])

    def _show_warnings(self, warnings: Sequence[str], caveats: Sequence[str] = ()) -> None:
        set_label_text(self.warnings_label, "\n".join(f"\N{WARNING SIGN} {text}" for text in warnings))
        set_label_text(self.caveats_label, "\n".join(caveats))

    def refresh(self) -> None:
        """Update all tables and labels from the displayed result, or clear them if there is none."""
        case_state = self.workspace.current
        result_item = case_state.session.displayed_item if case_state else None
        for widget in (self._result_row, self._export_row):
            widget.setVisible(bool(result_item and result_item.result))
        self.make_primary_button.setVisible(
            bool(case_state and case_state.result and result_item is not case_state.session.primary)
        )
        if case_state is None or result_item is None or result_item.result is None:
            self.headline_label.setText("Click Segment to mark the tumour.")
            self._show_warnings(case_state.case.notes if case_state else ())
            for table in (self.region_table, self.reference_table, self.lesion_table):
                table.set_contents((), ())
            for text_label in (self.location_label, self.lesion_notes_label):
                text_label.hide()
            return
        result = result_item.result
        self.result_selector.set_options(
            (finished_item.title, finished_item) for finished_item in case_state.session.finished_items
        )
        self.result_selector.select_value(result_item)
        self.accepted_checkbox.setChecked(case_state.session.get_item_status(result_item) is Status.ACCEPTED)
        self.headline_label.setText(formatting.format_headline(result_item))
        self._show_warnings(list_warnings(case_state.session, result), formatting.list_caveats(result))

        rows = [
            (
                region,
                *(
                    formatting.format_region_row(result_item.statistics[region])
                    if result_item.statistics
                    else ["…"] * 6
                ),
            )
            for region in Region
        ]
        if result_item.statistics and (cavity_ml := result_item.cavity_ml):
            rows.append(("Cavity", formatting.format_millilitres(cavity_ml)))
        self.region_table.set_contents(
            ("", "mL", f"{formatting.format_coverage(result)} range", "Conf.", "Unsure", "~Dice", "Side"),
            rows,
        )
        colours = self.workspace.display.colours
        for row_index, (name, *_) in enumerate(rows):
            region_labels = REGION_LABELS.get(name, (Label.CAVITY,))
            if item := self.region_table.item(row_index, 0):
                item.setToolTip(DISPLAY_NAMES[name.upper()])
                if len(region_labels) == 1:
                    item.setIcon(create_colour_icon(colours[region_labels[0]]))
        self.region_table.fit_columns()
        for column, text in enumerate(_HEADER_TOOLTIPS):
            if header_item := self.region_table.horizontalHeaderItem(column):
                header_item.setToolTip(text)

        scores = zip(("Dice", "HD95 (mm)"), formatting.format_score_rows(result_item), strict=False)
        self.reference_table.set_contents(
            ("Against the reference", *SCORED_REGIONS), [(name, *cells) for name, cells in scores]
        )
        lesions = result_item.lesions or ()
        lesion_rows = formatting.format_lesion_rows(lesions[:_MAX_LISTED_LESIONS], result)
        first_header = (
            "Lesion" if len(lesions) <= _MAX_LISTED_LESIONS else f"{_MAX_LISTED_LESIONS} of {len(lesions)}"
        )
        self._lesion_positions = [position for position, _ in lesion_rows]
        self.lesion_table.set_contents(
            (first_header, *formatting.LESION_HEADER[1:]), [cells for _, cells in lesion_rows]
        )
        set_label_text(self.lesion_notes_label, formatting.format_lesion_notes(lesions))
        set_label_text(
            self.location_label,
            formatting.format_location(result_item.location) if result_item.location else "",
        )
