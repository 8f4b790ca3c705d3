"""The most that a node may say it holds, which is also the most that is read from files."""

from typing import Annotated

from pydantic import Field

MAX_IMAGES, MAX_CLASSES, MAX_PIXELS = 2_000_000, 10_000, 80_000_000
BUCKETS = 1000
"""An example's content puts it in one of these, and that decides whether it is held out."""
Bucket = Annotated[int, Field(ge=0, le=BUCKETS)]
