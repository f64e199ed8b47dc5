import torch

from tfusion_plugin.models.siamese import Verifier


def test_verifier_is_a_symmetric_linear_function_of_squared_differences():
    verifier = Verifier(2)
    verifier.score.load_state_dict(
        {"weight": torch.tensor([[-1, -0.5]]), "bias": torch.tensor([3])}
    )
    first, second = torch.tensor([[1.0, 0], [2, 2]]), torch.tensor([[3.0, -4], [2, 2]])
    assert verifier(first, second).tolist() == [3 - 4 - 8, 3] == verifier(second, first).tolist()
