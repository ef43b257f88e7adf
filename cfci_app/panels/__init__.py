"""The side panels and their dialogs."""
