"""The types of settings, each of which reads its value as people write it, and writes it back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator
from pydantic_core import ErrorDetails, PydanticSerializationError

from fade_flower.core.options import values
from fade_flower.core.options.budgets import Budgets, Bytes, parse_limit
from fade_flower.core.options.values import AUTO, PerCut, Steps

Scalar = bool | int | float | str

Count = Annotated[int, BeforeValidator(values.whole_number)]
Number = Annotated[float, BeforeValidator(values.number)]
PathText = Annotated[str, BeforeValidator(values.path)]
ColumnName = Annotated[str, BeforeValidator(lambda value: str(value).strip())]
Options = Annotated[str, BeforeValidator(values.options_text)]
NoneIsAuto = PlainSerializer(lambda value: AUTO if value is None else value)
Radius = Annotated[
    Annotated[float, Field(ge=0, le=1e4)] | None, BeforeValidator(values.number_or_auto), NoneIsAuto
]
Channels = Annotated[
    Annotated[Count, Field(ge=1, le=values.MAX_CHANNELS)] | None,
    BeforeValidator(values.none_if_auto),
    NoneIsAuto,
]
Switch = Annotated[bool | None, BeforeValidator(values.none_if_auto), NoneIsAuto]
Size = Annotated[
    tuple[int, int] | None,
    PlainValidator(values.image_size),
    PlainSerializer(lambda size: AUTO if size is None else f"{size[0]}x{size[1]}"),
]
ByCut = Annotated[PerCut, PlainValidator(PerCut.parse), PlainSerializer(PerCut.written)]
StepRange = Annotated[Steps, PlainValidator(Steps.parse), PlainSerializer(Steps.written)]
ByteLimit = Annotated[
    int, PlainValidator(parse_limit), PlainSerializer(lambda size: size and str(Bytes(size)))
]
BudgetShares = Annotated[Budgets, PlainValidator(Budgets.parse), PlainSerializer(str)]


@contextmanager
def interruptible() -> Iterator[None]:
    """Restore Ctrl-C while settings are written, which pydantic turns into an error of its own."""
    try:
        yield
    except PydanticSerializationError as error:
        if "KeyboardInterrupt" in str(error):  # When it writes JSON, only the text is left.
            raise KeyboardInterrupt from None
        raise


def setting(default: Scalar, meaning: str, **limits: Any) -> Any:
    """Return a field whose default is written as a user would write it."""
    return Field(default, description=meaning, validate_default=True, **limits)


def listed(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def explained(error: ErrorDetails) -> str:
    """Say why a value is wrong."""
    if error["type"] == "value_error":
        reason = str(error["ctx"]["error"])
    else:
        reason = f"{error['msg'].removeprefix('Input ')}, not {error['input']!r}"
    return reason if reason.endswith("?") else f"{reason}."
