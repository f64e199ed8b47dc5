import pytest

from tfusion_plugin import InputError
from tfusion_plugin.host.config.loading import parse_evaluation_options
from tfusion_plugin.settings import FusionSettings


@pytest.mark.parametrize(
    "line",
    [
        "evaluate train.lr 0.1",
        "evaluate fusion.alpha 0.5",
        "evaluate k_reciprocal.k1 9",
        "evaluate fusion.method paper fusion.enabled False",
        "fit fusion.rerank True",
        "fit fusion.enabled False",
        "fit test.dist_metric euclidean",
        "sweep fusion.alpha 0.5",
    ],
)
def test_check_keys_rejects_key_that_command_ignores(line):
    command, *options = line.split()
    with pytest.raises(InputError, match=f"{options[0]} has no effect"):
        parse_evaluation_options(options, command)


@pytest.mark.parametrize("command", ["evaluate", "fit", "sweep"])
def test_check_keys_accepts_key_of_selected_method(command):
    options = ["fusion.method", "paper", "fusion.top", "3"]
    assert parse_evaluation_options(options, command).fusion.top == 3


def test_fusion_settings_rejects_key_of_another_method():
    with pytest.raises(InputError, match="alpha has no effect"):
        FusionSettings(alpha=0.5)


def test_from_config_uses_only_keys_of_selected_method():
    keys = {**vars(FusionSettings()), "window": 700.0}
    assert FusionSettings.from_config(keys) == FusionSettings()
    assert FusionSettings.from_config(keys | {"method": "paper"}).window == 700
