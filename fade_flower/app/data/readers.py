"""The reader for each kind of data."""

from fade_flower.app.data.reader import Reader


def reader_for(modality: str) -> Reader:
    if modality == "text":
        # Imported here, since a device with images has no use for it.
        from fade_flower.app.data.text_reader import TextReader

        return TextReader()
    return Reader()
