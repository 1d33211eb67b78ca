import pytest
import torch

from flawline.train.transfer import merge_classes, transfer_weights
from tests.train.helpers import make_network


def test_merge_classes_replaces_only_disjoint_lists():
    assert merge_classes(["a", "b"], ["c", "b"]) == ["a", "b", "c"]
    assert merge_classes(["a", "b"], ["d", "c"]) == ["d", "c"]


@pytest.mark.parametrize("head", ["decoupled", "coupled", "stem"])
@pytest.mark.parametrize("class_count", [3, 40])  # 40 classes widen the head
def test_adding_classes_preserves_existing_scores(head, class_count):
    source, target = make_network(2, head=head), make_network(class_count, head=head)
    for weight in source.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    x = torch.rand(2, 3, 64, 64)
    assert transfer_weights(source, target, same_classes=True)["backbone"] == 1
    expected, actual = source(x), target(x)
    torch.testing.assert_close(actual.class_logits[..., :2], expected.class_logits)
    torch.testing.assert_close(actual.box_logits, expected.box_logits)


def test_class_outputs_are_not_transferred_between_tasks():
    source, target = make_network(), make_network()
    torch.nn.init.constant_(source.head["p3"].classes[-1].bias, 5)
    assert 0.9 < transfer_weights(source, target, same_classes=False)["head"] < 1
    assert target.head["p3"].classes[-1].bias.max() < 0
