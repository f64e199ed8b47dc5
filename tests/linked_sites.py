"""Builds sightings with known identities for the report's tests, without running the linker."""

import base64
import io

import numpy as np
import pandas as pd
from bs4 import BeautifulSoup

from tfusion_plugin import Sightings
from tfusion_plugin.linking.identities import Identities
from tfusion_plugin.report.page import write_report
from tfusion_plugin.report.tracks import build_track_table
from tfusion_plugin.report.units import TimeUnit

MONDAY = np.datetime64("2026-03-16T00:00", "us")
MINUTE, HOUR, DAY = 60, 3600, 86_400


def build_site(lines, confidence=None, origin=MONDAY, **columns):
    """Return sightings and identities with one row per line (identity, camera, start, end).

    Times are seconds after `origin`, or plain numbers if that is None. Rows are sorted by start.
    """
    tracks = pd.DataFrame(lines, columns=["identity", "camera", "start", "end"])
    tracks = tracks.astype({"start": float, "end": float})
    tracks = tracks.sort_values("start", kind="stable", ignore_index=True)
    span = tracks[["start", "end"]].to_numpy()
    span = span if origin is None else origin + (span * 1e6).round().astype("m8[us]")
    tracks = tracks.assign(first_seen=span[:, 0], last_seen=span[:, 1], timeline=0)
    identity, index = tracks["identity"].to_numpy(), np.arange(len(tracks))
    camera = tracks["camera"].to_numpy(str)
    sightings = Sightings(np.ones((len(index), 1)), camera, span[:, 0], span=span, **columns)
    confidence = np.ones(len({*identity})) if confidence is None else np.asarray(confidence)
    return sightings, Identities(identity, index, tracks, confidence, is_seconds=origin is not None)


def build_tracks(lines, **options):
    """Return the report's track table for the `lines` of `build_site`."""
    sightings, identities = build_site(lines, **options)
    return build_track_table(sightings, identities, TimeUnit.from_sightings(sightings))


def render_report(site, directory, **options):
    """Write the report on a `site` of sightings and identities, and parse it."""
    write_report(*site, "site", directory / "site.html", **options)
    return parse_page(directory / "site.html")


def parse_page(path):
    return BeautifulSoup(path.read_text("utf-8"), "html.parser")


def get_text(element):
    """Return the visible text of a parsed element, with single spaces."""
    return " ".join(element.get_text(" ").split())


def read_download(page, name):
    """Parse the CSV file that a parsed `page` offers under `name`."""
    content = page.find("a", download=name)["href"].partition("base64,")[2]
    return pd.read_csv(io.BytesIO(base64.b64decode(content)))
