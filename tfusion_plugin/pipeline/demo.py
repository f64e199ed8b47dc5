"""The demo: train on one simulated site, then follow people through the videos of another."""

import io
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pandas as pd

from tfusion_plugin.data.crops import read_crops
from tfusion_plugin.data.drawing import DrawnCrop
from tfusion_plugin.data.filming import render_site_videos
from tfusion_plugin.data.simulator import Site
from tfusion_plugin.host.engine.checkpoints import Checkpoints
from tfusion_plugin.host.evaluator import write_results
from tfusion_plugin.host.workflows.train import run_training
from tfusion_plugin.identification import identify
from tfusion_plugin.pipeline.annotation import ANNOTATED_VIDEO, label_videos, write_annotated_video
from tfusion_plugin.pipeline.extraction import process_sources
from tfusion_plugin.pipeline.settings import PipelineSettings
from tfusion_plugin.pipeline.sources import list_sources
from tfusion_plugin.report.formats import write_table
from tfusion_plugin.report.page import write_report
from tfusion_plugin.report.plots import draw_transits
from tfusion_plugin.report.routes import summarize_routes
from tfusion_plugin.report.units import TimeUnit
from tfusion_plugin.sightings import Sightings
from tfusion_plugin.storage.outputs import PLOT, REPORT, RESULTS, check_output

TRAINING_OPTIONS = """
    model.name osnet_x0_25  model.pretrained False  data.height 64  data.width 32
    train.max_epoch 6  train.lr 0.003  train.lr_scheduler cosine  train.print_freq 100
    test.dist_metric cosine  fusion.enabled True  fusion.rerank True
"""
VIDEO_SITE = Site(cameras=4, people=120, duration=480, transit=20, look_alikes=1, lighting=0.25)
"""Easier than the evaluated site, because the network trains for only seconds."""
CAMERA_NAMES = "entrance", "lobby", "stairs", "canteen", "lift", "yard"
START_TIME = pd.Timestamp("2026-03-16 08:00")
OUTPUT_TYPES = {
    "report.html": REPORT,
    "results.json": RESULTS,
    "transits.png": PLOT,
    "annotated.mp4": ANNOTATED_VIDEO,
}


def run_demo(output_directory: Path, options: Sequence[str] = ()) -> None:
    """Write a report, an annotated video, the test's results and the tutorial's input files."""
    for name, output_type in OUTPUT_TYPES.items():
        check_output(output_directory / name, output_type)
    with tempfile.TemporaryDirectory() as temporary_name:
        directory = Path(temporary_name)
        example_directory = directory / "example"
        print("1/3 Training a small network on simulated people")
        results = _train_network(directory, example_directory / "network.pth", options)
        print("2/3 Rendering the videos of another simulated site")
        _write_videos(example_directory)
        _write_crops(directory / "simulated", example_directory)
        print("3/3 Following its people across the cameras")
        person_count = _process_videos(example_directory, output_directory, options)
        _move_example_files(example_directory, output_directory)
    write_results(results, output_directory)
    rows = results["simulated"]["rows"]
    print(
        f"Found {person_count} people. The simulated site has {VIDEO_SITE.people}.\n"
        f"On the network's simulated test, mAP is {rows['visual']['mAP']:.1f} by appearance alone "
        f"and {rows['fused']['mAP']:.1f} with transit times.\n"
        f"Open {output_directory / 'report.html'} and {output_directory / 'annotated.mp4'}"
    )


def _train_network(directory: Path, weights_path: Path, options: Sequence[str]) -> dict[str, Any]:
    """Train and test in `directory` without torchreid's output, and return the results."""
    pairs = [*TRAINING_OPTIONS.split(), "data.save_dir", str(directory), *options]
    with redirect_stdout(io.StringIO()):
        results = run_training(
            "", ["simulated_source"], ["simulated"], root=str(directory), options=pairs
        )
    weights_path.parent.mkdir()
    shutil.copyfile(str(Checkpoints(directory).find_newest()), weights_path)
    return results


def _process_videos(example_directory: Path, output_directory: Path, options: Sequence[str]) -> int:
    """Write the report, the plot and the first camera's video. Returns the number of people."""
    settings = PipelineSettings(example_directory / "network.pth", options=options)
    sources = list_sources([example_directory / "videos.csv"])
    videos = process_sources(sources, settings, example_directory.parent / "cache")
    sightings = Sightings.concatenate([video.sightings for video in videos])
    for query_image in filter(None, read_crops(sightings, [len(sightings) // 2])):
        query_image.save(example_directory / "someone.png")
    identities = identify(sightings, device=settings.device)
    write_report(sightings, identities, "A simulated site", output_directory / "report.html")
    routes = summarize_routes(identities.transits())
    draw_transits(routes, TimeUnit.from_sightings(sightings), output_directory / "transits.png")
    boxes = next(label_videos(videos, identities.identity))
    write_annotated_video(sources[0].video, boxes, {}, output_directory / "annotated.mp4")
    return len(identities)


def _write_videos(directory: Path) -> None:
    """Render `VIDEO_SITE` as videos, with a track file for each and a manifest."""
    cameras = CAMERA_NAMES[: VIDEO_SITE.cameras]
    render_site_videos(VIDEO_SITE, cameras, directory / "videos")
    rows = [(f"videos/{name}.mp4", name, str(START_TIME), f"videos/{name}.txt") for name in cameras]
    table = pd.DataFrame(rows, columns=["path", "camera", "time", "tracks"])
    write_table(table, "csv", directory / "videos.csv")


def _write_crops(dataset_directory: Path, directory: Path) -> None:
    """Copy a simulated dataset's crops under names without labels, and write their manifest."""
    paths = sorted(
        dataset_directory.glob("*/*.png"), key=lambda path: DrawnCrop.from_path(path).time
    )
    names = [f"crops/{index:04d}.png" for index in range(len(paths))]
    (directory / "crops").mkdir()
    for name, path in zip(names, paths, strict=True):
        shutil.copyfile(path, directory / name)
    ground_truth = pd.DataFrame(map(DrawnCrop.from_path, paths))
    times = (START_TIME + pd.to_timedelta(ground_truth["time"], "s")).dt.round("ms")
    cameras = [CAMERA_NAMES[index] for index in ground_truth["camera"]]
    table = pd.DataFrame({"path": names, "camera": cameras, "time": times})
    write_table(table, "csv", directory / "sightings.csv")


def _move_example_files(example_directory: Path, output_directory: Path) -> None:
    """Move all example files or none, so that they never replace or mix with existing files."""
    names = sorted(os.listdir(example_directory))
    if existing_names := [name for name in names if os.path.lexists(output_directory / name)]:
        print(
            f"{output_directory} already contains {', '.join(existing_names)}, so the example "
            "files are not written."
        )
        return
    for name in names:
        shutil.move(example_directory / name, output_directory / name)
