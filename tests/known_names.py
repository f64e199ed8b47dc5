"""Reads the names of a `--known` file as one name for each row."""

from tfusion_plugin.data.known import get_row_names, read_corrections


def read_row_names(path, sightings):
    return get_row_names(read_corrections(path, sightings, None), len(sightings))
