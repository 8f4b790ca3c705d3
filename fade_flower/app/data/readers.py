"""The reader for each kind of data. Each is imported when asked for, since it loads torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fade_flower.app.data.reader import Reader


def reader_for(modality: str) -> "Reader":
    if modality == "text":
        from fade_flower.app.data.text_reader import TextReader

        return TextReader()
    from fade_flower.app.data.reader import Reader

    return Reader()
