import pytest
import timm
import torch

from tests.train.helpers import make_network


@pytest.mark.parametrize(("name", "level"), [("resnet18", 3), ("mobilenetv4", 5)])
def test_loaded_weights_reproduce_timm_features(name, level):
    """Folding the normalization changes the stem's padding value, so the test pads with the mean color itself."""
    backbone = make_network(backbone=name, levels=(level, level)).backbone.eval()
    original = timm.create_model(backbone.repository.removeprefix("timm/"), features_only=True)
    mean, std = (torch.tensor(original.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, 64, 64)], original)
    backbone.load_timm_weights(original.eval().state_dict())
    image = torch.rand(1, 3, 64, 64)
    stem = backbone["stem"].conv
    actual = torch.nn.functional.pad(image - mean, stem.padding * 2) + mean
    stem.padding = (0, 0)
    for layer_name, layer in backbone.items():
        actual = actual if layer_name.startswith("outlet") else layer(actual)
    if name == "mobilenetv4":  # timm's last feature map follows a 1x1 convolution that the backbone omits
        actual = original.blocks[4](actual)
    torch.testing.assert_close(actual, original((image - mean) / std)[level - 1], atol=5e-3, rtol=1e-3)
