"""The banner that shows an error, with buttons for its remedies.

It overlays the views, so that nothing shifts under the pointer when it appears or disappears.
"""

from typing import override

from PySide6.QtCore import QEvent, QObject, QPoint
from PySide6.QtWidgets import QFrame, QHBoxLayout, QPushButton, QWidget

from cfci_app.controllers.application import Controllers
from cfci_app.model.workspace import BannerMessage
from cfci_app.widgets import create_button, create_label


class NotificationBanner(QFrame):
    """A strip that shows the workspace's current notification, and is hidden if there is none."""

    def __init__(self, controllers: Controllers) -> None:
        super().__init__()
        self.setObjectName("banner")
        self.text_label = create_label("", wrap=True)
        self._views: QWidget | None = None
        self.buttons: list[QPushButton] = []
        self._layout = QHBoxLayout(self)
        self._layout.setContentsMargins(10, 5, 6, 5)
        self._layout.addWidget(self.text_label, 1)
        self.hide()
        self._dismiss = controllers.notifications.dismiss_error
        controllers.workspace.events.banner_message.connect(self.show_notification)

    def attach_overlay(self, parent: QWidget, views: QWidget) -> None:
        """Overlay the banner across the top of `views`, or of `parent` while `views` is hidden."""
        self._views = views
        self.setParent(parent)
        for widget in (parent, views):
            widget.installEventFilter(self)

    @override
    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() in (QEvent.Type.Resize, QEvent.Type.Show):
            self._update_geometry()
        return False

    def _update_geometry(self) -> None:
        if (parent := self.parentWidget()) and self._views:
            covered_widget = self._views if self._views.isVisible() else parent
            left, width = (
                parent.mapFromGlobal(covered_widget.mapToGlobal(QPoint())).x(),
                covered_widget.width(),
            )
            self.setGeometry(left, 0, width, self._layout.totalHeightForWidth(width))
            self.raise_()

    def show_notification(self, notification: BannerMessage | None) -> None:
        """Show the text and remedy buttons of `notification`, or hide the banner if it is None."""
        for old_button in self.buttons:
            old_button.hide()
            old_button.deleteLater()
        self.buttons = []
        self.text_label.setText(notification.text if notification else "")
        self.setVisible(notification is not None)
        if notification:
            self.buttons = [
                create_button(*remedy) for remedy in (*notification.actions, ("Dismiss", self._dismiss))
            ]
            for new_button in self.buttons:
                self._layout.addWidget(new_button)
                new_button.show()
            self._update_geometry()
