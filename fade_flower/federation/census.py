"""What a device found when it last read its data, kept in its `state-dir` for the status."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fade_flower.core.files import write_whole

FILE_NAME = "census.json"

Tally = Annotated[int, Field(ge=0, lt=2**40)]


class Census(BaseModel):
    model_config = ConfigDict(frozen=True)

    examples: Tally | None = None
    """This counts the examples that the run can use, and is None if privacy withholds that."""
    unreadable: Tally = 0
    """Files that are left out as half written or damaged."""
    other_class: Tally = 0
    """Examples that are left out since the run does not have their class."""

    @classmethod
    def read(cls, state: Path) -> Self | None:
        with suppress(OSError, ValidationError):
            return cls.model_validate_json((state / FILE_NAME).read_bytes())
        return None

    def write(self, state: Path) -> None:
        if self != self.read(state):  # Flash memory wears.
            write_whole(state / FILE_NAME, self.model_dump_json().encode(), private=True)
