import json
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from flawline.core.image_io import list_images, read_image
from flawline.model.architecture import FAMILIES, Architecture
from flawline.model.attention import Attention
from flawline.model.checkpoint import load_checkpoint
from flawline.model.layer_summary import list_layers
from tests.train.helpers import make_network


def test_projected_neck_has_documented_shapes():
    layers = list_layers(Architecture(80, width=0.5, project=True), (640, 640))
    shapes = {layer.name: (layer.input, layer.output) for layer in layers}
    assert shapes["neck.project"] == ((512, 20, 20), (256, 20, 20))
    assert shapes["neck.top_down.p4.block"] == ((512, 40, 40), (256, 40, 40))
    assert shapes["neck.bottom_up.p5.block"] == ((768, 20, 20), (512, 20, 20))


@pytest.mark.parametrize("family", FAMILIES)
def test_layer_totals_match_torch_flop_counter(family):
    network = make_network(family=family, block="ghost", fusion="add", head="stem", levels=(2, 5)).eval()
    assert network.architecture.has_attention == any(isinstance(module, Attention) for module in network.modules())
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, 64, 96))
    layers = list_layers(network.architecture, (64, 96))
    assert 2 * sum(layer.multiply_adds for layer in layers) == counter.get_total_flops()
    assert sum(layer.parameters for layer in layers) == sum(weight.numel() for weight in network.parameters())


def test_inspect_draws_feature_maps_and_reports_inactive_level(cli, demo, demo_weights, tmp_path):
    arguments = ["--image", list_images(demo / "images" / "val")[0], "--out", tmp_path]
    assert "dark" not in cli("inspect", demo_weights, *arguments).stdout
    checkpoint = load_checkpoint(demo_weights)
    checkpoint.network.neck.bottom_up["p4"].block.merge.conv.weight.data.zero_()
    checkpoint.save(tmp_path / "dead.pt")
    output = cli("inspect", tmp_path / "dead.pt", *arguments).stdout
    assert "P4 is inactive" in output and "P3 scores up to" in output
    assert read_image(tmp_path / "p3.png", 8).mean() > read_image(tmp_path / "p4.png", 8).mean()


def test_inspect_bundle_does_not_import_torch(cli, demo_bundle, demo_weights):
    script = "import sys; sys.modules['torch'] = None; from flawline.cli.main import main; main()"
    command = [sys.executable, "-c", script, "inspect", demo_bundle, "--json"]
    bundle = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    weights = json.loads(cli("inspect", demo_weights, "--json").stdout)
    assert (bundle["multiply_adds"], bundle["classes"]) == (weights["multiply_adds"], weights["classes"])
    assert "fp32: pass on" in cli("inspect", demo_bundle).stdout
