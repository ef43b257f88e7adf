"""The dialog that shows every series of a case as a thumbnail, for preview and selection."""

from collections.abc import Callable
from functools import partial
from html import escape

from PySide6.QtCore import Qt
from PySide6.QtGui import QIcon, QImage, QPixmap
from PySide6.QtWidgets import QDialog, QGridLayout, QHBoxLayout, QScrollArea, QVBoxLayout, QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.controllers.series import THUMBNAIL_SIZE, get_acquisition_plane
from cfci_app.model.display import Plane
from cfci_app.model.signals import Subscription
from cfci_app.views.slice_view import SliceView
from cfci_app.widgets import create_button, create_label, create_row
from cfci_core.cases.case_files import CaseFiles
from cfci_core.io.images import ImageSource
from cfci_core.modality import Modality

_COLUMN_COUNT = 4


def _format_acquisition(source: ImageSource) -> str:
    """Return the plane, slice thickness, time and derived flag of `source`, as far as they are known."""
    acquisition, parts = source.acquisition, []
    if acquisition.slice_axis is not None:
        parts += [Plane(acquisition.slice_axis).name.capitalize(), f"{acquisition.slice_spacing_mm:.3g} mm"]
    if acquisition.time:
        parts.append(f"{acquisition.time:%H:%M}")
    return " · ".join([*parts, "derived"] if acquisition.is_derived else parts)


class SeriesTile(QWidget):
    """The thumbnail and description of one series, with a toggle button for each modality.

    Args:
        source: The series or image file.
        on_preview: Called when the thumbnail is clicked.
        on_modality_clicked: Called with the modality whose button is clicked.
    """

    def __init__(
        self,
        source: ImageSource,
        on_preview: Callable[[], object],
        on_modality_clicked: Callable[[Modality], object],
    ) -> None:
        super().__init__()
        self.thumbnail_button = create_button("…", on_preview, "thumbnail")
        self.thumbnail_button.setFixedSize(THUMBNAIL_SIZE)
        self.thumbnail_button.setIconSize(THUMBNAIL_SIZE)
        self.thumbnail_button.setAccessibleName(f"Look at {source.name}")
        self.modality_buttons = {
            modality: create_button(modality, partial(on_modality_clicked, modality), "small")
            for modality in Modality
        }
        for modality_button in self.modality_buttons.values():
            modality_button.setCheckable(True)
        name_label = create_label(
            self.fontMetrics().elidedText(source.name, Qt.TextElideMode.ElideRight, THUMBNAIL_SIZE.width())
        )
        name_label.setToolTip(f"<p>{escape(source.name)}</p>")
        button_row = create_row(*self.modality_buttons.values())
        button_row.layout().setSpacing(2)  # type: ignore[union-attr]
        layout = QVBoxLayout(self)
        layout.setSpacing(3)
        layout.setContentsMargins(0, 0, 0, 8)
        for widget in (
            self.thumbnail_button,
            name_label,
            create_label(_format_acquisition(source), "quiet"),
            button_row,
        ):
            layout.addWidget(widget)
        self.setFixedWidth(THUMBNAIL_SIZE.width())

    def set_thumbnail(self, thumbnail: QImage | str) -> None:
        """Show `thumbnail`, which is an image, or the error message if the series could not be read."""
        if isinstance(thumbnail, str):
            self.thumbnail_button.setText("Cannot be shown")
            self.thumbnail_button.setToolTip(f"<p>{escape(thumbnail)}</p>")
        elif self.thumbnail_button.icon().isNull():
            self.thumbnail_button.setText("")
            self.thumbnail_button.setIcon(QIcon(QPixmap.fromImage(thumbnail)))


class SeriesDialog(QDialog):
    """A grid of a case's series beside a slice preview, for assigning series to modalities."""

    def __init__(self, controllers: Controllers, files: CaseFiles, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle(f"The series of {files.name}")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.controllers, self.workspace, self.series_state = (
            controllers,
            controllers.workspace,
            controllers.workspace.series,
        )
        self.tiles = {
            source: SeriesTile(
                source,
                partial(self._request_preview, source, files),
                partial(self._on_modality_clicked, source),
            )
            for source in dict.fromkeys([*files.other_sources, *files.sources])
        }
        tile_container = QWidget()
        grid = QGridLayout(tile_container)
        grid.setAlignment(Qt.AlignmentFlag.AlignTop | Qt.AlignmentFlag.AlignLeft)
        for index, tile in enumerate(self.tiles.values()):
            grid.addWidget(tile, *divmod(index, _COLUMN_COUNT))
        scroll_area = QScrollArea(widgetResizable=True)
        scroll_area.setWidget(tile_container)
        scroll_area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        scroll_area.setFixedWidth(_COLUMN_COUNT * (THUMBNAIL_SIZE.width() + 8) + 30)
        self.preview_view: SliceView | None = None
        self._plane = Plane.AXIAL
        self.reasons_label = create_label("", "quiet", wrap=True)
        self._preview_layout = QVBoxLayout()
        self._preview_layout.addWidget(
            create_label(
                "Click a picture to look through it with the wheel, and a name below it to choose it.",
                wrap=True,
            )
        )
        self._preview_layout.addStretch()
        self._preview_layout.addWidget(self.reasons_label)
        self._preview_layout.addWidget(create_button("Close", self.close))
        layout = QHBoxLayout(self)
        layout.addWidget(scroll_area)
        layout.addLayout(self._preview_layout, 1)
        self.resize(1200, 680)
        self._subscriptions = (
            Subscription(
                lambda: [self.series_state.events.thumbnails, self.workspace.events.current], self.refresh
            ),
            Subscription(lambda: [self.series_state.events.preview], self._show_preview),
        )
        self.finished.connect(self._on_finished)
        controllers.series.load_thumbnails(files)
        self._request_preview(next(iter(files.selected_sources.values()), files.sources[0]), files)
        self.refresh()

    def _request_preview(self, source: ImageSource, files: CaseFiles) -> None:
        self._plane = get_acquisition_plane(source)
        self.controllers.series.preview(source, files)

    def _on_modality_clicked(self, source: ImageSource, modality: Modality) -> None:
        """Assign `source` to `modality`, or clear the assignment if the click unchecked the button."""
        self.controllers.cohort.assign_scan(
            modality, source if self.tiles[source].modality_buttons[modality].isChecked() else None
        )
        self.refresh()

    def _show_preview(self) -> None:
        if self.preview_view:
            self.preview_view.hide()
            self.preview_view.release()
        if case_state := self.series_state.preview:
            self.preview_view = SliceView(
                self.controllers, case_state, self._plane, next(iter(case_state.layers))
            )
            self._preview_layout.insertWidget(1, self.preview_view, 100)

    def refresh(self) -> None:
        """Update the thumbnails, the modality assignments and the reasons for them."""
        selected_row = self.workspace.cohort.selected_row
        assert selected_row is not None
        for source, tile in self.tiles.items():
            if source in self.series_state.thumbnails:
                tile.set_thumbnail(self.series_state.thumbnails[source])
            for modality, modality_button in tile.modality_buttons.items():
                modality_button.setChecked(selected_row.source.selected_sources.get(modality) == source)
        self.reasons_label.setText("\n".join(selected_row.source.selection_reasons.values()))

    def _on_finished(self) -> None:
        for subscription in self._subscriptions:
            subscription.cancel()
        if self.preview_view:
            self.preview_view.release()
        self.controllers.series.close()
