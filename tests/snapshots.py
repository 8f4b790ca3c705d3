from pathlib import Path


def files_in(folder):
    """All that a folder holds, to show that nothing has changed."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
