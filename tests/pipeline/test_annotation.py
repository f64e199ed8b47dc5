import numpy as np
import pytest

from tfusion_plugin.pipeline.annotation import _draw_label, _make_label


def draw_name(name):
    image = np.zeros((40, 200, 3), np.uint8)
    text, font = _make_label(7, name)
    _draw_label(image, text, [0, 30], (255, 255, 255), font, 20)
    return image.tobytes()


@pytest.mark.parametrize("name", ["Zoë", "Иван", "Ελένη", "ნინო"])
def test_label_draws_the_letters_of_a_name(name):
    assert draw_name(name) not in (draw_name("?" * len(name)), draw_name(""))


def test_label_omits_a_name_that_no_font_covers(caplog):
    unassigned_character = "\u0378"
    assert draw_name(unassigned_character) == draw_name("")
    assert "No installed font" in caplog.text
