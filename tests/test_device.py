import pytest
import torch

from tfusion_plugin import InputError
from tfusion_plugin.device import choose_device, compute_inner_products


def fake_gpus(monkeypatch, capabilities, builds=("sm_75", "sm_80", "sm_90a")):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(builds))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda d: capabilities[d.index or 0])


@pytest.mark.parametrize(
    ("name", "expected"),
    [("auto", "cuda"), ("cpu", "cpu"), ("CUDA", "cuda"), (torch.device("cuda", 1), "cuda:1")],
)
def test_choose_device_resolves_name(monkeypatch, name, expected):
    fake_gpus(monkeypatch, [(8, 6), (9, 0)])
    assert choose_device(name) == torch.device(expected)


def test_choose_device_auto_is_cpu_without_gpu(monkeypatch):
    fake_gpus(monkeypatch, [])
    assert choose_device("auto").type == "cpu"


@pytest.mark.parametrize("name", ["gpu", "cuda", "cuda:2", "cuda:-1", "", None])
def test_choose_device_rejects_missing_device(monkeypatch, name):
    fake_gpus(monkeypatch, [])
    with pytest.raises(InputError, match="no device"):
        choose_device(name)


@pytest.mark.parametrize(
    ("capability", "builds", "expected"),
    [
        ((6, 1), ["sm_75", "compute_90"], "cpu"),
        ((7, 0), ["sm_75"], "cpu"),
        ((12, 0), ["sm_90"], "cpu"),
        ((12, 0), ["sm_90", "compute_90"], "cuda"),
        ((12, 1), ["sm_120"], "cuda"),
        ((9, 4), ["gfx942"], "cuda"),
    ],
)
def test_choose_device_warns_and_uses_cpu_without_kernels(
    monkeypatch, caplog, capability, builds, expected
):
    fake_gpus(monkeypatch, [capability], builds)
    assert choose_device("auto").type == expected
    assert ("no kernels" in caplog.text) == (expected == "cpu")


@pytest.mark.parametrize("shape", [(0, 40, 8), (3, 40, 8), (40, 50, 1), (40, 50, 515)])
def test_compute_inner_products_equals_matmul_for_any_strides(shape):
    rows, columns, dimension = shape
    left, right = torch.randn(rows, 2 * dimension)[:, ::2], torch.randn(dimension, columns).T
    torch.testing.assert_close(
        compute_inner_products(left, right), left @ right.T, atol=1e-4, rtol=1e-5
    )
