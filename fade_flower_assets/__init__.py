"""Files that Flower's bundle cannot carry, and so must live outside `fade_flower`.

The bundle carries no binary file, and its copy of `fade_flower` hides the installed one. This
package holds the sample data, the fleet files, the report's template and, in a wheel, the files at
the repository's root.
"""
