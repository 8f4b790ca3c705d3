"""The commands and all that they need: readers, run folders and reports."""
