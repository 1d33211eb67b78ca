import pytest
import torch

from flawline.core.errors import FlawlineError
from flawline.core.input_spec import InputSpec
from flawline.model.architecture import Architecture, get_model_fields
from flawline.model.checkpoint import Checkpoint, load_checkpoint
from flawline.model.decoder import HeadOutput, decode_head_output
from flawline.model.network import Network

FROZEN_DFL = 16  # weights that the published counts include, and that our decoder does not store


@pytest.mark.parametrize(
    ("architecture", "count"),
    [
        (Architecture(80), 3_157_200),
        (Architecture(80, levels=(2, 5)), 3_354_144),
        (Architecture(80, **get_model_fields("s")), 11_166_560),
        (Architecture(80, **get_model_fields("m")), 25_902_640),
        (Architecture(80, **get_model_fields("l")), 43_691_520),
        (Architecture(80, **get_model_fields("x")), 68_229_648),
        # Counted by Ultralytics, for 6 classes.
        (Architecture(6, **get_model_fields("yolo11s")), 9_430_114),
        (Architecture(6, **get_model_fields("yolo11m")), 20_057_634),
        (Architecture(6, **get_model_fields("yolo11l")), 25_315_106),
        (Architecture(6, **get_model_fields("yolo11x")), 56_880_706),
    ],
)
def test_parameter_counts_match_published_counts(architecture, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in Network(architecture).parameters()) + FROZEN_DFL == count


def test_decoded_distance_is_bin_expectation_times_stride():
    box = torch.full((1, 4, 16, 1, 2), -50.0)
    for side, bins in enumerate([[1], [2, 3], [0], [15]]):
        box[0, side, bins] = 0
    boxes, scores = decode_head_output(
        HeadOutput.from_levels([(box.reshape(1, 64, 1, 2), torch.zeros(1, 1, 1, 2))], [8])
    )
    assert boxes[0].tolist() == [pytest.approx(row) for row in ([-4, -16, 4, 124], [4, -16, 12, 124])]
    assert scores.tolist() == [[[0.5], [0.5]]]


@pytest.fixture
def saved_checkpoint(tmp_path):
    network = Network(Architecture(2, width=0.125, levels=(3, 4)))
    Checkpoint(network, ["傷", "=dent"], InputSpec((64, 96), 114, 12), {"abc"}, nms_iou=0.55).save(tmp_path / "best.pt")
    return tmp_path / "best.pt", network


def test_checkpoint_round_trips_as_plain_data(saved_checkpoint):
    path, network = saved_checkpoint
    assert torch.load(path, weights_only=True)["format_version"] == 1
    loaded = load_checkpoint(path)
    assert (loaded.classes, loaded.spec, loaded.training_image_hashes) == (
        ["傷", "=dent"],
        InputSpec((64, 96), 114, 12),
        {"abc"},
    )
    assert loaded.nms_iou == 0.55
    torch.testing.assert_close(loaded.network.state_dict(), network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        (lambda content: content.update(format_version=2), "format version 2"),
        (lambda content: content.update(classes=["one"]), "does not name each"),
        (lambda content: content.update(nms_iou=0), "complete detector"),
        (lambda content: content["weights"].popitem(), "complete detector"),
        (lambda content: content["architecture"].update(width=1e9), "width must be"),
        (lambda content: content["weights"]["backbone.stem.conv.weight"].fill_(torch.nan), "NaN"),
    ],
)
def test_invalid_checkpoint_error_names_path(saved_checkpoint, change, expected_message):
    content = torch.load(saved_checkpoint[0], weights_only=True)
    change(content)
    torch.save(content, saved_checkpoint[0])
    with pytest.raises(FlawlineError, match=rf"best\.pt.*{expected_message}"):
        load_checkpoint(saved_checkpoint[0])


@pytest.mark.parametrize("kept_length", [0, 100, 0.5])
def test_truncated_checkpoint_is_refused(saved_checkpoint, kept_length):
    content = saved_checkpoint[0].read_bytes()
    saved_checkpoint[0].write_bytes(content[: int(kept_length * len(content)) if kept_length < 1 else kept_length])
    with pytest.raises(FlawlineError, match="not a PyTorch checkpoint, or is damaged"):
        load_checkpoint(saved_checkpoint[0])


def test_fields_absent_from_released_checkpoints_use_defaults(saved_checkpoint):
    path, network = saved_checkpoint
    content = torch.load(path)
    for key in ("backbone", "head_width", "family", "nested_blocks"):
        del content["architecture"][key]
    del content["nms_iou"]
    torch.save(content, path)
    checkpoint = load_checkpoint(path)
    assert (checkpoint.network.architecture, checkpoint.nms_iou) == (network.architecture, 0.7)
