"""Qt actions, menus and a toolbar, built from the command table and synchronised with the workspace."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QMainWindow, QMenu

from cfci_app import theme
from cfci_app.commands.command import Command, MenuTable
from cfci_app.commands.table import TOOLBAR_COMMAND_NAMES
from cfci_app.controllers.application import Controllers
from cfci_app.model.signals import Subscription

_DISPLAY_FIELDS_IN_MENUS = (
    "layer",
    "layout",
    "overlay",
    "labels_on",
    "crosshair",
    "reference",
    "fusion",
    "flicker",
    "cutaway",
    "frame_tumour",
)
_TOOLBAR_ACTIONS_WITH_TEXT = ("open", "export_labels", "report")


class CommandBars:
    """The menu bar and toolbar of a window.

    Attributes:
        commands: All commands of the table, in menu order.
        actions: The `QAction` of each command, by command name.
    """

    def __init__(self, window: QMainWindow, controllers: Controllers, menu_table: MenuTable) -> None:
        self.controllers, self.workspace = controllers, controllers.workspace
        self.commands = [command for commands in menu_table.values() for command in commands if command]
        self.actions = {command.name: self._create_action(window, command) for command in self.commands}
        menus_by_title: dict[str, QMenu] = {}
        for title, commands in menu_table.items():
            parent_title, _, menu_title = title.rpartition("/")
            menu = menus_by_title[title] = QMenu(menu_title, window)
            if parent_title == "&File":
                menus_by_title[parent_title].insertMenu(menus_by_title[parent_title].actions()[-2], menu)
            else:
                (menus_by_title[parent_title] if parent_title else window.menuBar()).addMenu(menu)
            for command in commands:
                menu.addAction(self.actions[command.name]) if command else menu.addSeparator()
        self.recent_menu = QMenu("Open recent", window)
        self.recent_menu.aboutToShow.connect(self._populate_recent_menu)
        menus_by_title["&File"].insertMenu(self.actions["demo"], self.recent_menu)

        self.toolbar = window.addToolBar("Tools")
        self.toolbar.setMovable(False)
        self.toolbar.toggleViewAction().setVisible(False)
        for name in TOOLBAR_COMMAND_NAMES:
            self.toolbar.addAction(self.actions[name]) if name else self.toolbar.addSeparator()
        for name in _TOOLBAR_ACTIONS_WITH_TEXT:
            style = Qt.ToolButtonStyle.ToolButtonTextBesideIcon
            self.toolbar.widgetForAction(self.actions[name]).setToolButtonStyle(style)  # type: ignore[attr-defined]
        settings_signals = [
            *self.workspace.display.get_signals(*_DISPLAY_FIELDS_IN_MENUS),
            *self.workspace.tools.get_signals("tool", "label"),
            self.workspace.follow_up.events.data,
        ]
        self._subscription = Subscription(
            lambda: [
                *settings_signals,
                *self.workspace.get_case_signals("displayed_item", "result", "editing_mask"),
            ],
            self.refresh,
        )
        self._has_edit_preview = False
        self._draft_subscription = Subscription(
            lambda: self.workspace.get_case_signals("draft"), self._on_draft_changed
        )
        self.refresh()

    def _create_action(self, window: QMainWindow, command: Command) -> QAction:
        action = QAction(command.text, window, checkable=command.is_checked is not None)
        action.setShortcuts(QKeySequence.listFromString(command.keys) if command.keys else [])
        action.setToolTip(f"{command.text} ({command.keys})" if command.keys else command.text)
        if command.icon:
            action.setIcon(theme.load_icon(command.icon))
        action.triggered.connect(lambda: command.run())
        action.triggered.connect(self.refresh)
        return action

    def _populate_recent_menu(self) -> None:
        self.recent_menu.clear()
        for path in self.workspace.recent:
            action = self.recent_menu.addAction(str(path).replace("&", "&&"))
            action.triggered.connect(partial(self._open_recent, path))

    def _open_recent(self, path: Path, checked: bool = False) -> None:
        self.controllers.cohort.open_path(path)

    def _on_draft_changed(self) -> None:
        """Refresh the actions only when an edit preview appears or disappears."""
        if self._has_edit_preview != (has_edit_preview := self.workspace.proposal is not None):
            self._has_edit_preview = has_edit_preview
            self.refresh()

    def refresh(self) -> None:
        """Update the enabled and checked state of every action from the workspace."""
        for command in self.commands:
            self.actions[command.name].setEnabled(command.precondition.is_met(self.workspace))
            if command.is_checked:
                self.actions[command.name].setChecked(command.is_checked())
