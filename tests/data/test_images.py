import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tfusion_plugin import InputError
from tfusion_plugin.data.images import check_images, read_image

COLOURS = np.random.default_rng(0).integers(20, 230, (16, 8, 3), np.uint8)
GREY = COLOURS[..., 0]
# How a camera stores an upright image under each EXIF orientation.
STORED = {
    1: COLOURS,
    2: COLOURS[:, ::-1],
    3: COLOURS[::-1, ::-1],
    4: COLOURS[::-1],
    5: COLOURS.swapaxes(0, 1),
    6: np.rot90(COLOURS),
    7: COLOURS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(COLOURS, -1),
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_read_image_applies_exif_orientation(tmp_path, suffix):
    for orientation, pixels in STORED.items():
        (exif := Image.Exif())[0x0112] = orientation
        lossless_options = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}
        path = tmp_path / f"a.{suffix}"
        Image.fromarray(pixels).save(path, exif=exif, **lossless_options.get(suffix, {}))
        assert_allclose(np.asarray(read_image(path), int), COLOURS, atol=5)


@pytest.mark.parametrize(
    ("name", "pixels", "expected"),
    [
        ("a.png", GREY.astype(np.uint16) * 257, GREY),
        ("a.tiff", GREY.astype(np.uint16) * 257, GREY),
        ("a.tiff", GREY.astype(np.int32), GREY),
        ("a.tiff", GREY.astype(np.float32) / 255, GREY),
        ("a.png", COLOURS[..., ::-1].astype(np.uint16) * 257, COLOURS),
        ("a.tiff", COLOURS[..., ::-1].astype(np.uint16) * 257, COLOURS),
    ],
)
def test_read_image_scales_deep_photograph_to_8_bits(tmp_path, name, pixels, expected):
    cv2.imwrite(str(tmp_path / name), pixels)
    assert_array_equal(read_image(tmp_path / name), Image.fromarray(expected).convert("RGB"))


@pytest.mark.parametrize(
    ("name", "dtype", "channels", "offset", "step"),
    [
        ("a.png", np.uint16, 1, 7000, 4),
        ("a.png", np.uint16, 3, 29000, 1),
        ("a.tiff", np.uint16, 3, 0, 16),
        ("a.tiff", np.int16, 1, -500, 4),
        ("a.tiff", np.int32, 1, 10**6, 1000),
        ("a.tiff", np.float32, 1, 20, 0.06),
    ],
)
def test_read_image_stretches_sensor_values(tmp_path, name, dtype, channels, offset, step):
    ramp = np.arange(256).reshape(32, 8, 1)
    cv2.imwrite(str(tmp_path / name), (offset + step * ramp.repeat(channels, 2)).astype(dtype))
    assert_allclose(np.asarray(read_image(tmp_path / name), int), ramp.repeat(3, 2), atol=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_read_image_matches_torchreid_for_8_bit_modes(tmp_path, mode):
    image = Image.fromarray(COLOURS).convert(mode)
    path = tmp_path / ("a.tiff" if mode == "CMYK" else "a.png")
    image.save(path, **({"transparency": bytes(range(200))} if mode == "P" else {}))
    assert_array_equal(read_image(path), image.convert("RGB"))


def test_check_images_lists_unreadable_files_without_content(tmp_path):
    (tmp_path / "door.mp4").write_bytes(b"\0\0\0 ftypisom\0\0\2\0" * 50)
    Image.fromarray(np.full((4, 4), np.nan, np.float32)).save(tmp_path / "nan.tiff")
    with pytest.raises(InputError, match=r"(?s)mp4 \(it is no image.*tiff .*NaN") as error_info:
        check_images([str(tmp_path / "door.mp4"), str(tmp_path / "nan.tiff")])
    assert "ftyp" not in str(error_info.value)
