"""User preferences that persist between runs."""

from contextlib import suppress

from pydantic import BaseModel, ValidationError

from cfci_app.model.display import Layout
from cfci_app.storage import paths
from cfci_core.errors import CfciError
from cfci_core.io import files


class Preferences(BaseModel, extra="allow"):
    """Contents of the settings file. Unknown keys from a later release are preserved."""

    format: int = 1
    recent: list[str] = []
    models: list[str] = []
    """Model files that the user has opened."""
    layout: Layout = Layout.FOUR
    neurological: bool = False
    colour_blind: bool = False
    geometry: str = ""

    @classmethod
    def load(cls) -> Preferences:
        """Read the settings file, or return the defaults if it is missing or invalid."""
        with suppress(OSError, ValidationError):
            return cls.model_validate_json(paths.get_settings_path().read_bytes())
        return cls()

    def save(self) -> None:
        """Write the settings file. Write errors are ignored."""
        with suppress(CfciError):  # too minor to interrupt the user
            files.write_atomically(paths.get_settings_path(), self.model_dump_json(indent=2))

    def add_recent_item(self, field_name: str, item: str, max_length: int | None = None) -> None:
        """Move `item` to the front of a most-recently-used list, and save.

        Items that other windows have saved in the meantime are merged in.

        Args:
            field_name: Name of the list: "recent" or "models".
            item: Path to add.
            max_length: Maximum length of the list, or None for no limit.
        """
        items = [item, *getattr(Preferences.load(), field_name), *getattr(self, field_name)]
        setattr(self, field_name, list(dict.fromkeys(items))[:max_length])
        self.save()
