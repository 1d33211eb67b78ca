"""`calibrate` and `qat` keep the better INT8 model. A fake quantizer changes only the guard's record."""

import pytest
from msgspec.structs import replace

from flawline.bundle.bundle import Bundle
from flawline.calib.pipeline import calibrate_bundle, is_int8_better, update_int8
from flawline.core.errors import FlawlineError, GateError


def make_fake_quantizer(accepted=True, loss_change=0.0, image_count_change=0):
    def quantize_bundle(writer, fp32, source, previous):
        record = previous.manifest.int8
        loss = replace(record.comparison.loss, value=record.comparison.loss.value + loss_change)
        comparison = replace(record.comparison, loss=loss, images=record.comparison.images + image_count_change)
        writer.update_manifest(int8=replace(record, key="new", accepted=accepted, comparison=comparison))

    return quantize_bundle


@pytest.mark.parametrize(
    ("changes", "force", "is_replaced"),
    [
        ({"loss_change": 0.001}, False, False),
        ({"loss_change": -0.001}, False, True),
        ({"loss_change": 0.001, "image_count_change": 1}, False, True),
        ({"accepted": False}, True, True),
    ],
)
def test_update_saves_unless_worse_on_same_data(bundle_copy, demo, changes, force, is_replaced):
    summary = update_int8(bundle_copy, demo / "good", make_fake_quantizer(**changes), force)
    assert summary.int8 == Bundle.open(bundle_copy).manifest.int8 and (summary.int8.key == "new") == is_replaced


def test_rejected_int8_does_not_replace_accepted_one(bundle_copy, demo):
    manifest = Bundle.open(bundle_copy).manifest
    with pytest.raises(GateError, match="is unchanged"):
        update_int8(bundle_copy, demo / "good", make_fake_quantizer(accepted=False))
    assert Bundle.open(bundle_copy).manifest == manifest


def test_int8_rejected_on_cpu_is_worse_and_format_1_is_upgraded(demo_bundle):
    manifest = Bundle.open(demo_bundle).manifest
    rejected_on_cpu = replace(manifest, int8=replace(manifest.int8, cpu=replace(manifest.int8.cpu, accepted=False)))
    assert is_int8_better(manifest, rejected_on_cpu) and not is_int8_better(rejected_on_cpu, manifest)
    assert not is_int8_better(replace(manifest, int8=replace(manifest.int8, cpu=None)), manifest)


@pytest.mark.parametrize("keyword", [{"images": 0}, {"budget": -1}, {"budget": "0.5"}])
def test_calibrate_bundle_validates_keywords(keyword):
    with pytest.raises(FlawlineError, match=f"{next(iter(keyword))} cannot be"):
        calibrate_bundle("bundle", "data", **keyword)
