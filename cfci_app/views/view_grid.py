"""The grid of views, arranged by the current layout, with the legend below it."""

from collections.abc import Sequence
from html import escape
from typing import override

import numpy as np
from PySide6.QtCore import QSize, Qt, QTimer
from PySide6.QtGui import QImage, QResizeEvent
from PySide6.QtWidgets import QGridLayout, QLabel, QSizePolicy, QVBoxLayout, QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.model.case_state import CaseState
from cfci_app.model.display import Layout, Plane
from cfci_app.model.result_item import ResultItem
from cfci_app.model.signals import Subscription
from cfci_app.render import comparison
from cfci_app.render.frame import compute_column_count, compute_view_bounds
from cfci_app.render.legend import build_colour_bars, build_legend
from cfci_app.views.edit_preview_bar import EditPreviewBar
from cfci_app.views.slice_view import SliceView
from cfci_app.views.volume_view import VolumeView
from cfci_app.widgets import create_label, format_legend_html
from cfci_core.modality import Modality

_PLANE_ORDER = (Plane.AXIAL, Plane.CORONAL, Plane.SAGITTAL)
_LIGHT_BOX_SLICE_COUNT = 12
_HEADER_HEIGHT = 42  # pixels


class ViewGrid(QWidget):
    """The container that creates and arranges the views, and points them at the current case."""

    def __init__(self, controllers: Controllers) -> None:
        super().__init__()
        self.controllers, self.workspace = controllers, controllers.workspace
        self.slice_views: list[SliceView] = []
        self.headers: dict[ResultItem, QLabel] = {}
        self.volume_view = VolumeView(controllers)
        self.volume_view.double_clicked.connect(lambda: self.toggle_maximised(self.volume_view))
        self.maximised: QWidget | None = None
        self.legend = create_label("", "legend", wrap=True, rich=True)
        self.edit_preview_bar = EditPreviewBar(controllers, self)
        self.legend.setMinimumHeight(self.edit_preview_bar.height())
        self._layout_key: object = None
        self._cells: list[tuple[QWidget, int, int]] = []
        self._grid = QGridLayout()
        self._grid.setSpacing(2)
        layout = QVBoxLayout(self)
        layout.setSpacing(0)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addLayout(self._grid, 1)
        layout.addWidget(self.legend)
        display = self.workspace.display
        layout_fields = ("layout", "plane", "frame_tumour", "flicker")
        legend_fields = (
            "overlay",
            "region",
            "selection",
            "colour_blind",
            "reference",
            "brain_mask",
            "fusion",
            "layer",
            "colour_layer",
        )
        workspace_signals = [
            *display.get_signals(*layout_fields, *legend_fields),
            *self.workspace.follow_up.get_signals("data", "flicker_index"),
        ]
        case_fields = (
            "result",
            "error",
            "model_description",
            "displayed_item",
            "compared_items",
            "selected_diff_target",
            "brain_mask",
            "focus",
            "windows",
        )
        self._subscription = Subscription(
            lambda: [*workspace_signals, *self.workspace.get_case_signals(*case_fields)], self.refresh
        )

    @property
    def columns(self) -> tuple[ResultItem, ...]:
        """The results shown side by side; empty outside the comparison layouts."""
        case_state = self.workspace.current
        return case_state.columns if case_state and self.workspace.display.layout.is_comparison else ()

    @property
    def visits(self) -> tuple[CaseState, ...]:
        """The displayed visits: all of them, one while flickering, or none outside the follow-up layout."""
        state, display = self.workspace.follow_up, self.workspace.display
        if display.layout is not Layout.VISITS or state.data is None:
            return ()
        return (state.data.visits[state.flicker_index],) if display.flicker else state.data.visits

    @property
    def active_view(self) -> QWidget:
        """The maximised view, else the view that was last clicked, else the first view."""
        views: list[QWidget] = [*self.slice_views, self.volume_view]
        focus_widget = self.focusWidget()
        focused_view = next(
            (
                view
                for view in views
                if view.isVisible() and (view is focus_widget or view.isAncestorOf(focus_widget))
            ),
            None,
        )
        return self.maximised or focused_view or views[0]

    def capture_image(self, widget: QWidget) -> QImage:
        """Return an image of `widget`, after bringing the 3D view up to date.

        Args:
            widget: One view, this grid, or the window that contains it.
        """
        self.volume_view.flush_updates()
        return widget.grab().toImage()

    def _list_tiles(
        self, case_state: CaseState, layout: Layout
    ) -> list[tuple[CaseState, str, ResultItem | None, int | None]]:
        """Return (case, layer, result, slice index) for each view of a single-plane layout, else []."""
        if layout is Layout.MODALITIES:
            return [(case_state, name, None, None) for name in (*Modality, *case_state.images)]
        if layout is Layout.LIGHT_BOX:
            slice_range = (
                (case_state.focus or case_state.case.anchor.tissue_box)[self.workspace.display.plane]
                if case_state.layers
                else slice(0, 1)
            )
            slice_indices = np.linspace(slice_range.start, slice_range.stop, 2 * _LIGHT_BOX_SLICE_COUNT + 1)[
                1::2
            ].astype(int)
            return [(case_state, "", None, index) for index in np.unique(slice_indices).tolist()]
        if layout is Layout.VISITS:
            return [(visit, "", visit.session.displayed_item, None) for visit in self.visits]
        return (
            [(case_state, "", result_item, None) for result_item in self.columns]
            if layout is Layout.COMPARE_ONE
            else []
        )

    def refresh(self) -> None:
        """Rebuild the views if their arrangement has changed, and update the headers and the legend."""
        case_state, display, columns, visits = (
            self.workspace.current,
            self.workspace.display,
            self.columns,
            self.visits,
        )
        if case_state is None:
            return
        layout = display.layout if display.layout.is_persistent or columns or visits else Layout.FOUR
        tiles, column_count = self._list_tiles(case_state, layout), 1
        if tiles and case_state.layers:
            bounds = compute_view_bounds(case_state.case, tiles[0][0].focus if display.frame_tumour else None)
            extent_mm = (np.ptp(bounds, axis=1) * case_state.case.grid.spacing)[list(display.plane.axes)]
            available_size = self.size() - QSize(0, self.legend.height())
            column_count = compute_column_count(
                len(tiles), available_size, extent_mm, _HEADER_HEIGHT if tiles[0][2] else 0
            )
        if self._layout_key != (
            layout_key := (layout, columns, tiles, tiles and display.plane, column_count)
        ):
            self._layout_key = layout_key
            self._remove_views()
            self._cells = (
                self._create_tiled_cells(tiles, column_count)
                if tiles
                else self._create_multiplanar_cells(case_state, layout, columns)
            )
            self._arrange_cells()
        for view in self.slice_views if not tiles else ():
            if view.case_state is not case_state:
                view.set_case(case_state)
        self.volume_view.set_case(case_state, columns if layout is Layout.COMPARE_3D else ())
        for result_item, header in self.headers.items():
            title, subtitle = (
                comparison.format_column_heading(result_item, columns)
                if columns
                else (result_item.name, self._format_visit_subtitle(result_item))
            )
            header.setText(f"<b>{escape(title)}</b><br><small>{escape(subtitle)}&nbsp;</small>")
        legend_case = visits[-1] if visits else case_state
        self.legend.setText(
            format_legend_html(
                build_legend(legend_case, display, list(self.headers)),
                build_colour_bars(legend_case, display),
            )
            or "&nbsp;"
        )

    @staticmethod
    def _format_visit_subtitle(visit: ResultItem) -> str:
        """Return the name of the visit's case, or "" if it equals the visit's name."""
        return visit.result.case_name if visit.result and visit.result.case_name != visit.name else ""

    @override
    def resizeEvent(self, event: QResizeEvent) -> None:
        height = self.edit_preview_bar.height()
        self.edit_preview_bar.setGeometry(0, self.height() - height, self.width(), height)
        QTimer.singleShot(0, self, self.refresh)

    def _create_slice_view(
        self,
        case_state: CaseState,
        plane: Plane,
        layer: str = "",
        result_item: ResultItem | None = None,
        index: int | None = None,
    ) -> SliceView:
        view = SliceView(self.controllers, case_state, plane, layer, result_item, index)
        view.double_clicked.connect(lambda: self.toggle_maximised(view))
        self.slice_views.append(view)
        return view

    def _create_header(self, result_item: ResultItem) -> QLabel:
        header = self.headers[result_item] = create_label("", "column", rich=True)
        header.setAlignment(Qt.AlignmentFlag.AlignHCenter | Qt.AlignmentFlag.AlignTop)
        header.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        return header

    def _remove_views(self) -> None:
        for widget in [*self.slice_views, *self.headers.values()]:
            self._grid.removeWidget(widget)
            widget.hide()
            widget.release() if isinstance(widget, SliceView) else widget.deleteLater()
        self.slice_views, self.headers, self.maximised = [], {}, None

    def _create_tiled_cells(
        self, tiles: Sequence[tuple[CaseState, str, ResultItem | None, int | None]], column_count: int
    ) -> list[tuple[QWidget, int, int]]:
        """Create the views and headers for `tiles`, and return (widget, grid row, grid column) for each."""
        cells: list[tuple[QWidget, int, int]] = []
        for tile_index, (case_state, layer, result_item, index) in enumerate(tiles):
            header_row, column = 2 * (tile_index // column_count), tile_index % column_count
            cells += [(self._create_header(result_item), header_row, column)] if result_item else []
            cells.append(
                (
                    self._create_slice_view(
                        case_state, self.workspace.display.plane, layer, result_item, index
                    ),
                    header_row + 1,
                    column,
                )
            )
        return cells

    def _create_multiplanar_cells(
        self, case_state: CaseState, layout: Layout, columns: Sequence[ResultItem]
    ) -> list[tuple[QWidget, int, int]]:
        """Return (widget, grid row, grid column) for a three-plane or 3D layout, creating its slice views."""
        cells: list[tuple[QWidget, int, int]] = []
        if layout is Layout.FOUR:
            cells = [
                (self._create_slice_view(case_state, plane), *divmod(plane_index, 2))
                for plane_index, plane in enumerate(_PLANE_ORDER)
            ]
            return [*cells, (self.volume_view, 1, 1)]
        if layout is Layout.COMPARE_3D:
            return [(self.volume_view, 0, 0)]
        for column_index, result_item in enumerate(columns):
            cells.append((self._create_header(result_item), 0, column_index))
            cells += [
                (self._create_slice_view(case_state, plane, result_item=result_item), row, column_index)
                for row, plane in enumerate(_PLANE_ORDER, 1)
            ]
        return cells

    def toggle_maximised(self, view: QWidget) -> None:
        """Maximise `view`, or restore the grid if a view is already maximised."""
        self.maximised = None if self.maximised else view
        for slice_view in self.slice_views:
            slice_view.set_maximised(slice_view is self.maximised)
        self._arrange_cells()

    def _arrange_cells(self) -> None:
        """Lay out the cells, or only the maximised view and its header, and hide the other widgets."""
        cells = self._cells
        if self.maximised:
            header = self.headers.get(getattr(self.maximised, "result_item", None))  # type: ignore[arg-type]
            cells = [(self.maximised, 1, 0), *([(header, 0, 0)] if header else [])]
        visible_widgets = [cell[0] for cell in cells]
        for widget in [*self.slice_views, *self.headers.values(), self.volume_view]:
            self._grid.removeWidget(widget)
            if widget not in visible_widgets and widget.parent():
                widget.hide()
        for widget, row, column in cells:
            self._grid.addWidget(widget, row, column)
            widget.show()
        for index in range(self._grid.columnCount()):
            self._grid.setColumnStretch(index, any(column == index for _, _, column in cells))
        for index in range(self._grid.rowCount()):
            self._grid.setRowStretch(
                index, any(row == index and not isinstance(widget, QLabel) for widget, row, _ in cells)
            )
