"""The page that is shown until a case is opened."""

from collections.abc import Mapping
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction, QIcon
from PySide6.QtWidgets import QLabel, QVBoxLayout, QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.widgets import create_button, create_label, create_row
from cfci_core.bundled import ICON_PATH

_MAX_RECENT_PATHS = 5


class WelcomePage(QWidget):
    """Brief instructions, with buttons that open a directory, the demo or a recent path."""

    def __init__(self, controllers: Controllers, actions: Mapping[str, QAction]) -> None:
        super().__init__()
        logo = QLabel(pixmap=QIcon(str(ICON_PATH)).pixmap(96))
        self.open_button = create_button("Open a folder…", actions["open"].trigger, "primary")
        self.demo_button = create_button("Try the synthetic demo", actions["demo"].trigger)
        widgets = [
            logo,
            create_label("CFCI Viewer", "title"),
            create_label(
                "Open or drop a folder with a patient's T1, T1ce, T2 and FLAIR. Then click Segment."
            ),
            create_label(
                "NIfTI or DICOM, with or without the skull. A folder of patients opens as a list.", "quiet"
            ),
            create_row(self.open_button, self.demo_button),
        ]
        for path in controllers.workspace.recent[:_MAX_RECENT_PATHS]:
            recent_button = create_button(
                path.name.replace("&", "&&"), partial(controllers.cohort.open_path, path), "link"
            )
            widgets.append(recent_button)
        widgets.append(create_label("For research, not diagnosis. Nothing leaves this computer.", "quiet"))
        layout = QVBoxLayout(self)
        layout.setSpacing(12)
        layout.addStretch(2)
        for widget in widgets:
            layout.addWidget(widget, alignment=Qt.AlignmentFlag.AlignHCenter)
        layout.addStretch(3)
