"""The base class of every value that is stored in a file or written by a user."""

from pydantic import BaseModel, ConfigDict


class Schema(BaseModel):
    """An immutable pydantic model that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
