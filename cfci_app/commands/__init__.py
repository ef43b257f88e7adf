"""The command table behind menus, shortcuts and buttons, and the commands that show dialogs."""
