from tfusion_plugin.data.drawing import DrawnCrop, draw_site
from tfusion_plugin.data.simulator import Site, simulate


def test_draw_site_encodes_ground_truth_in_file_names(tmp_path):
    site = Site(people=10, recordings=2, clock_offset=5000.0)
    draw_site(site, tmp_path / "site")
    drawn = sorted(
        (path.parent.name, *DrawnCrop.from_path(path)) for path in tmp_path.glob("*/*/*")
    )
    s = simulate(site)
    truth = zip(s.split, s.person, s.camera, s.recording, s.track, s.time, strict=True)
    assert drawn == sorted(truth)
