"""This is the one file that knows how the run folders of earlier formats differ from today's.

A folder is migrated in memory as it is read, so reading needs no right to write. On disk it takes
today's format when its settings are next written: config.toml first, and then the format in
summary.json. A kill between the two leaves a migrated config under the earlier format, so a
migration must leave what it has already migrated as it is.
"""

from collections.abc import Callable, Mapping

FORMAT_VERSION = 3
"""The second keeps frozen weights apart. The third has the settings below at other defaults."""
UNMARKED_FORMAT = 2
"""A comparison's small file for a run is of this format if it names none."""
UNMARKED_APP_FILES = ("5ffcc2338d2842a9de3e", "340ef3aa8112090f23f0", "409cb2fd2ec393e22c40")
"""Runs of format 2 recorded nothing for these app files, which do not state their own digests."""

Stored = dict[str, object]

# A stored run names every setting of its time. These say what it did before a setting existed,
# where that is not the setting's default.
AS_BEFORE: Stored = {
    "gradient-clip": 0,
    "modality": "images",
    "hold-out": "position",
}

# For a setting whose values now mean something else: the last format of the earlier meaning, and
# a function from that format's settings to those that must replace them.
REWRITES: list[tuple[int, Callable[[Stored], Stored]]] = []


def migrated_settings(stored: Mapping[str, object], version: int) -> Stored:
    """Return the settings under which today's code does what a run of this format did."""
    settings = AS_BEFORE | dict(stored)
    if settings.pop("half-transfer", False):
        settings["compression"] = "float16"
    # The summary names the layers that this gave, and a stored run keeps those.
    settings.pop("merge-frozen-layers", None)
    for last_version, rewrite in REWRITES:
        if version <= last_version:
            settings |= rewrite(settings)
    return settings
