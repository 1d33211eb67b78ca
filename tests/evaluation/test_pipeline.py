import json
import shutil

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from flawline import Detector, FlawlineError, GateError
from flawline.bundle.bundle import Bundle
from flawline.data.loader import load_dataset
from flawline.evaluation.pipeline import evaluate_backend, evaluate_bundle
from flawline.quality.confidence_bounds import compute_upper_bound
from tests.fakes.backend import (
    CLASSES,
    FakeBackend,
    make_bundle,
    make_crack_scores,
    make_dataset,
    make_image,
    write_images,
)
from tests.fakes.tiny_bundle import open_writer

pytestmark = pytest.mark.usefixtures("fake_backend")
SCORES = [0.04, 0.12, 0.16, 0.2] + [0.8] * 56  # a 12% bound allows two escapes of these 60
SQUARE_LABELS = ["0.25 0.25 0.5 0.5", "0.75 0.25 0.5 0.5", "0.25 0.75 0.5 0.5", "0.75 0.75 0.5 0.5"]


@pytest.fixture
def bundle(tmp_path):
    return make_bundle(tmp_path / "bundle").directory


@pytest.fixture
def data(tmp_path):
    return make_dataset(tmp_path / "data", make_crack_scores(SCORES))


@pytest.fixture
def good(tmp_path):
    scores = [0.4, 0.2] + [0.04] * 18
    return write_images(tmp_path / "good", {f"g{index}_0": [(score, 0)] for index, score in enumerate(scores)}, 500)


@pytest.fixture
def run_eval(cli):
    def run_with_json(*args, exit_code=0):
        result = cli("eval", *args, "--json")
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout)

    return run_with_json


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def label_squares(data, name, class_ids):
    rows = [f"{class_id} {square}\n" for class_id, square in zip(class_ids, SQUARE_LABELS)]
    (data / "labels/val" / f"{name}.txt").write_text("".join(rows))


def get_file_names(paths):
    return sorted(str(path).rsplit("/")[-1] for path in paths)


def test_eval_counts_parts_and_leaves_bundle_unchanged(run_eval, bundle, data, good):
    original_files = read_files(bundle)
    document = run_eval(bundle, data, "--good", good)
    assert (document["precision"], document["images"], document["saved"], document["refusal"]) == (
        "int8",
        60,
        False,
        None,
    )
    expected = {"count": 4, "parts": 60, "rate": 4 / 60, "bound": compute_upper_bound(4, 60), "note": ""}
    assert document["escape"] == document["single_defect_escape"] == expected
    assert (document["false_reject"]["count"], document["false_reject"]["bound"]) == (1, compute_upper_bound(1, 20))
    assert document["rejected"] == [item["source"] for item in document["false_rejects"]] == [str(good / "g0_0.png")]
    assert [item["source"] for item in document["missed_defects"]] == document["escaped"]
    assert document["confusion"] == [[56, 0, 4], [0, 0, 0], [0, 0, 0]]
    crack, seam = document["classes"]
    assert (crack["precision"], crack["recall"], crack["ap50_95"], seam["recall"]) == (1, 56 / 60, 1, None)
    assert [0.25, 0.06667, 0.05, 0.06667] in [list(point.values()) for point in document["curve"]]
    assert read_files(bundle) == original_files


def test_text_output_gives_rates_and_file_names(cli, bundle, data):
    text = cli("eval", bundle, data).stdout
    assert "Escapes: 4 of 60 defective parts (6.67%); at most 14.7% with 95% confidence" in text
    assert "part00_0.png" in text
    assert "False rejects: Not measured" in text


def test_api_takes_strings_and_returns_short_reprs(bundle, data):
    result = evaluate_bundle(str(bundle), str(data), max_escape=0.12)
    assert (result.map50, result.saved) == (1, True)
    assert max(len(repr(result)), len(repr(Detector(bundle).claim))) < 200
    with pytest.raises(FlawlineError, match="Did you mean 'val'"):
        evaluate_bundle(bundle, data, split="vall")
    with pytest.raises(GateError, match="299 defective parts are needed") as error:
        evaluate_bundle(bundle, data, max_escape="1%")
    assert not error.value.result.saved


def test_max_escape_saves_thresholds_that_cover_int8_and_fallbacks(run_eval, bundle, data, good):
    document = run_eval(bundle, data, "--good", good, "--max-escape", "12%")
    manifest = Bundle.open(bundle).manifest
    assert manifest.thresholds.conf == [0.153, 0.153]  # the third lowest INT8 score
    assert (manifest.claim.bound, manifest.claim.classes["crack"].bound) == (compute_upper_bound(2, 60), 0.12)
    assert document["single_defect_escape"]["bound"] == manifest.claim.bound
    assert (document["false_reject"]["count"], document["false_reject"]["bound"]) == (2, compute_upper_bound(3, 20))
    assert {result.precision for result in manifest.gate} == set(manifest.accuracy) == {"int8", "fp16", "fp32"}
    assert "At most 10.2% escapes" in (bundle / "report.html").read_text()
    for precision in ("int8", "fp16"):
        detector = Detector(bundle, precision=precision)
        assert detector.claim
        assert [detector(make_image([(score, 0)])).verdict for score in (0.12, 0.16)] == ["pass", "fail"]


def test_threshold_covers_fallback_with_lower_scores(run_eval, tmp_path, data):
    bundle = make_bundle(tmp_path / "high-gain", int8_gain=1.05).directory
    assert run_eval(bundle, data, "--max-escape", "12%")["claim"]["threshold"] == pytest.approx(0.16, abs=0.0011)


def test_low_stored_threshold_is_not_raised_without_benefit(run_eval, tmp_path):
    bundle = make_bundle(tmp_path / "sensitive", conf=0.1).directory
    data = make_dataset(tmp_path / "data", make_crack_scores([0.8] * 30))
    assert run_eval(bundle, data, "--max-escape", "10%")["thresholds"]["conf"] == [0.1, 0.1]


def test_strong_defects_do_not_justify_threshold_that_misses_weak_ones(run_eval, bundle, good, tmp_path):
    data = make_dataset(tmp_path / "two-defects", {f"part{index}": [(0.9, 0), (0.32, 0)] for index in range(40)})
    for index in range(40):
        label_squares(data, f"part{index}", [0, 0])
    assert run_eval(bundle, data, "--good", good, "--max-escape", "10%")["false_reject"]["count"] == 1
    assert Detector(bundle)(make_image([(0.32, 0)])).verdict == "fail"


def test_unmet_false_reject_target_saves_nothing_and_names_alternative(run_eval, bundle, data, good):
    original_files = read_files(bundle)
    document = run_eval(bundle, data, "--good", good, "--max-escape", "12%", "--max-false-reject", "5%", exit_code=1)
    assert "reject 10% of the 20 good parts" in document["refusal"]
    assert "--max-escape 15%" in document["refusal"]
    assert "crack (2)" in document["refusal"]
    assert read_files(bundle) == original_files
    assert "1 of 20" in run_eval(bundle, data, "--good", good, "--max-false-reject", "0", exit_code=1)["refusal"]


def test_default_false_reject_limit_refuses_and_override_is_unusable(run_eval, bundle, data, tmp_path):
    good = write_images(tmp_path / "noisy", {f"g{index}": [(0.9 if index < 5 else 0.04, 0)] for index in range(8)}, 500)
    assert not run_eval(bundle, data, "--good", good, "--max-escape", "12%", exit_code=1)["saved"]
    document = run_eval(bundle, data, "--good", good, "--max-escape", "12%", "--max-false-reject", "100%")
    assert document["headline"] == "Unusable for any class: it rejects 62.5% of good parts."
    assert f"<h1>{document['headline']}</h1>" in (bundle / "report.html").read_text()


@pytest.mark.parametrize(("missed_count", "exit_code"), [(4, 0), (10, 1)])
def test_new_data_contradicts_claim_beyond_sampling_error(run_eval, bundle, data, tmp_path, missed_count, exit_code):
    run_eval(bundle, data, "--max-escape", "12%")
    new_data = make_dataset(
        tmp_path / "new", make_crack_scores([0.04] * missed_count + [0.8] * (30 - missed_count)), 100
    )
    document = run_eval(bundle, new_data, "--report", tmp_path / "new.html", exit_code=exit_code)
    assert ("contradicted" in (document["refusal"] or "")) == bool(exit_code)
    assert ("Contradicted" in (tmp_path / "new.html").read_text()) == bool(exit_code)


def test_format_1_claim_is_described_as_part_level(run_eval, bundle, data):
    run_eval(bundle, data, "--max-escape", "12%")
    writer = open_writer(bundle)
    writer.update_manifest(claim=replace(writer.manifest.claim, single_defect=False, classes={}, conf=[]))
    writer.save_manifest()
    document = run_eval(bundle, data)
    assert "not for a part with one defect" in document["statement"]
    assert document["single_defect_escape"]["bound"] is None


def test_claim_does_not_apply_to_other_settings(run_eval, bundle, data):
    run_eval(bundle, data, "--max-escape", "12%")
    assert run_eval(bundle, data, "--precision", "fp16")["claim_applies"]
    document = run_eval(bundle, data, "--conf", "0.5")
    assert not document["claim_applies"]
    assert "does not apply" in document["statement"]

    recalibrated = open_writer(bundle)
    recalibrated.add_file("int8.onnx", "0.97 0 1")
    recalibrated.save_manifest()
    assert run_eval(bundle, data)["precision"] == "fp16"  # which the claim still covers
    document = run_eval(bundle, data, "--precision", "int8")
    assert not document["claim_applies"]
    assert document["escape"]["bound"] is None


def test_claim_on_tensorrt_int8_does_not_cover_cpu_int8(run_eval, bundle, data):
    assert run_eval(bundle, data, "--max-escape", "12%")["claim"]["covers_cpu_int8"]
    writer = open_writer(bundle)
    writer.update_manifest(claim=replace(writer.manifest.claim, covers_cpu_int8=False))
    writer.save_manifest()
    assert writer.manifest.claim_applies("int8", writer.manifest.thresholds, "tensorrt")
    assert Detector(bundle).precision == "fp16"
    document = run_eval(bundle, data, "--precision", "int8")
    assert not document["claim_applies"]
    assert "INT8 on TensorRT" in document["statement"]


def test_tuning_parts_give_no_better_bound_than_claim(run_eval, bundle, tmp_path):
    tuning, unseen_data = (
        make_dataset(tmp_path / str(serial), make_crack_scores([0.8] * 60), serial) for serial in (1, 100)
    )
    run_eval(bundle, tuning, "--max-escape", "12%")
    assert run_eval(bundle, tuning)["escape"]["bound"] == compute_upper_bound(2, 60)
    assert run_eval(bundle, unseen_data)["escape"]["bound"] == compute_upper_bound(0, 60)


def test_thresholds_that_fail_gate_are_not_saved(run_eval, bundle, tmp_path, monkeypatch):
    original_run = FakeBackend.run

    def run_with_spurious_score(self):
        boxes, scores = original_run(self)
        if scores[0, 2, 1] > 0.5:  # only on the golden image, below the other class at that anchor
            scores[0, 0, 1] = 0.09
        return boxes, scores

    monkeypatch.setattr(FakeBackend, "run", run_with_spurious_score)
    original_files, data = read_files(bundle), make_dataset(tmp_path / "low", make_crack_scores([0.04] * 30))
    assert "does not pass the gate" in run_eval(bundle, data, "--max-escape", "12%", exit_code=1)["refusal"]
    assert read_files(bundle) == original_files
    assert Detector(bundle, backend="fake", strict=True).precision == "int8"


def test_training_images_give_no_bound(run_eval, tmp_path, data, good):
    bundle = make_bundle(tmp_path / "bundle", training_images=[data / "images/val/part20_0.png"]).directory
    document = run_eval(bundle, data, "--good", good)
    assert document["escape"]["bound"] is document["single_defect_escape"]["bound"] is None
    assert "part20_0.png" in document["escape"]["note"]
    assert document["false_reject"]["bound"]
    assert "trained or calibrated" in run_eval(bundle, data, "--max-escape", "30%", exit_code=1)["refusal"]
    assert Bundle.open(bundle).manifest.claim is None
    assert run_eval(bundle, data, "--max-escape", "30%", "--skip-seen", "--group")["claim"]["parts"] == 29


def test_good_parts_that_trained_are_excluded_unless_none_remains(run_eval, tmp_path, data, good):
    paths = sorted(good.iterdir())
    rate = run_eval(make_bundle(tmp_path / "some", training_images=paths[:7]).directory, data, "--good", good)
    assert rate["false_reject"]["parts"] == len(paths) - 7 and rate["false_reject"]["bound"]
    rate = run_eval(make_bundle(tmp_path / "all", training_images=paths).directory, data, "--good", good)
    assert rate["false_reject"]["parts"] == len(paths) and rate["false_reject"]["bound"] is None


def test_another_exposure_of_training_part_gives_no_bound(run_eval, tmp_path):
    data = make_dataset(tmp_path / "data", {f"exp1_part{part}": [(0.8, 0)] for part in range(20)})
    for directory, suffix in (("images", "png"), ("labels", "txt")):
        (data / directory / f"train/train.{suffix}").rename(data / directory / f"train/exp2_part7.{suffix}")
    bundle = make_bundle(tmp_path / "bundle", training_images=[data / "images/train/exp2_part7.png"]).directory
    assert "exp1_part7.png" in run_eval(bundle, data)["escape"]["note"]
    assert run_eval(bundle, data, "--skip-seen")["escape"]["bound"] == compute_upper_bound(0, 19)


def test_duplicates_and_groups_count_once(run_eval, bundle, data, good):
    shutil.copy(good / "g0_0.png", good / "copy_0.png")
    document = run_eval(bundle, data, "--good", good, "--group", "^(.+)_")
    assert (document["escape"]["count"], document["escape"]["parts"]) == (2, 30)
    assert (document["false_reject"]["count"], document["false_reject"]["parts"]) == (1, 20)


@pytest.mark.parametrize("name_format", ["exp{view}_part{part}", "part{part}_png.rf.{view}"])
def test_exposures_and_augmented_copies_count_once_by_default(run_eval, bundle, tmp_path, name_format):
    names = [name_format.format(part=part, view=view) for part in range(10) for view in (1, 2, 3)]
    data = make_dataset(tmp_path / "data", {name: [(0.8, 0)] for name in names})
    good = write_images(tmp_path / "good", {name: [(0.04, 0)] for name in names[:6]}, 500)
    document = run_eval(bundle, data, "--good", good, "--max-escape", "10%", exit_code=1)
    assert "The sample has 10," in document["refusal"]
    assert document["single_defect_escape"]["bound"] == compute_upper_bound(0, 10)
    assert document["false_reject"]["parts"] == 2
    assert run_eval(bundle, data, "--group", ".+")["single_defect_escape"]["parts"] == 30


def test_eval_without_group_of_claim_warns(bundle, data, caplog):
    evaluate_bundle(bundle, data, max_escape="30%", group=True)
    assert "grouped images" not in caplog.text
    evaluate_bundle(bundle, data)
    assert "grouped images" in caplog.text


def test_report_inside_bundle_is_refused(bundle, data):
    original_files = read_files(bundle)
    with pytest.raises(FlawlineError, match="inside the bundle"):
        evaluate_bundle(bundle, data, conf=0.9, report=bundle / "report.html")
    assert read_files(bundle) == original_files


def test_refused_image_is_false_reject_and_no_evidence_for_claim(run_eval, bundle, data, good):
    cv2.imwrite(str(good / "black.png"), np.zeros((64, 64, 3), np.uint8))
    cv2.imwrite(str(data / "images/val/part20_0.png"), np.ones((64, 64, 3), np.uint8))
    document = run_eval(bundle, data, "--good", good)
    assert get_file_names(document["rejected"]) == ["black.png", "g0_0.png"]
    assert document["false_rejects"][0]["kind"] == "refused"
    assert (document["escape"]["parts"], document["single_defect_escape"]["parts"]) == (60, 59)


def test_no_defect_class_neither_fails_part_nor_hides_defect(run_eval, bundle, tmp_path):
    images = {"seam": [(0.04, 0.9)], "both": [(0.4, 0.9)], "crack": [(0.8, 0)], "weak": [(0.2, 0), (0, 0.9)]}
    data = make_dataset(tmp_path / "welds", images)
    assert run_eval(bundle, data)["escape"]["count"] == 0
    for document in (run_eval(bundle, data, "--no-defect", "seam"), run_eval(bundle, data)):
        assert get_file_names(document["escaped"]) + get_file_names(document["rejected"]) == ["weak.png", "both.png"]
        assert (document["false_reject"]["parts"], document["recall"]) == (2, 0.5)
        assert [0.25, 0.5, 0.5, 0.5] in [list(point.values()) for point in document["curve"]]
    assert Detector(bundle)(make_image([(0, 0.9)])).verdict == "pass"


def test_rules_apply_to_labels_and_detections_as_in_detector(run_eval, bundle, tmp_path):
    seam, crack = (0, 0.8), (0.8, 0)
    images = {"one": [seam], "two": [seam] * 2, "escape": [seam, (0, 0.1)], "reject": [seam] * 2, "crack": [(0.22, 0)]}
    data = make_dataset(tmp_path / "ruled", {**images, "mixed": [seam, crack]})
    for name, class_ids in {"two": [1, 1], "escape": [1, 1], "mixed": [1, 0]}.items():
        label_squares(data, name, class_ids)
    (tmp_path / "rules.yaml").write_text("classes:\n  crack: {conf: 0.2}\n  seam: {max_count: 1}\n")
    original_id = Bundle.open(bundle).id
    document = run_eval(bundle, data, "--rules", tmp_path / "rules.yaml")
    assert (get_file_names(document["escaped"]), get_file_names(document["rejected"])) == (
        ["escape.png"],
        ["reject.png"],
    )
    assert (document["escape"]["parts"], document["false_reject"]["parts"]) == (4, 2)
    detector = Detector(bundle)
    results = {path.stem: detector(path) for path in (data / "images/val").iterdir()}
    assert {name for name, result in results.items() if result.verdict == "pass"} == {"one", "escape"}
    assert results["two"].reasons == ["seam: 2 found, at most 1 allowed"]
    assert detector.bundle_id != original_id


def test_against_compares_both_rates_and_can_fail(run_eval, cli, bundle, data, good, tmp_path):
    reference_bundle = make_bundle(tmp_path / "old", classes=CLASSES[::-1], conf=0.14).directory
    against = run_eval(bundle, data, "--good", good, "--against", reference_bundle)["against"]
    assert get_file_names(item.pop("source") for item in against["missed"]) == ["part01_0.png", "part01_1.png"]
    assert against["missed"][0] == {"name": "crack", "box": [0, 0, 32, 32], "part_passes": True}
    counts = [against[name][rate]["count"] for name in ("old", "new") for rate in ("escape", "false_reject")]
    assert counts == [2, 2, 4, 1]
    document = run_eval(bundle, data, "--against", reference_bundle, "--fail-on-regression", exit_code=1)
    assert "escapes rise from 2 to 4" in document["refusal"]
    result = cli("eval", reference_bundle, data, "--against", bundle, "--fail-on-regression")
    assert (result.exit_code, "0 defects newly missed, 2 newly found" in result.stdout) == (0, True)


def test_evaluate_backend_includes_good_directory_of_dataset(bundle, data, good):
    good.rename(data / "good")
    opened = Bundle.open(bundle)
    evaluation = evaluate_backend(opened, FakeBackend(opened, "int8"), load_dataset(data, CLASSES), "int8")
    assert (evaluation.recall, evaluation.false_reject.count, evaluation.false_reject.parts) == (56 / 60, 1, 20)


def test_dataset_with_only_test_split_is_evaluated_whole(run_eval, cli, bundle, data):
    shutil.rmtree(data / "images/train")
    shutil.rmtree(data / "labels/train")
    (data / "data.yaml").write_text(f"test: images/val\nnames: {CLASSES}\n")
    assert run_eval(bundle, data, "--split", "test")["images"] == 60
    assert "Set split (--split) to test" in cli("eval", bundle, data).stderr


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--max-escape", "1"], "not a clear rate"),
        (["--max-escape", "0.5"], "not a clear rate"),
        (["--max-escape", "nan%"], "max_escape cannot be"),
        (["--max-false-reject", "5"], "max_false_reject cannot be"),
        (["--max-false-reject", "1"], "ambiguous"),
        (["--max-false-reject", "5%"], "without good parts"),
        (["--conf", "1"], "below 1"),
        (["--conf", "0.3", "--max-escape", "5%"], "Use them apart"),
        (["--good", "nowhere"], "not a directory with images"),
        (["--rules", "nowhere.yaml"], "cannot be read"),
        (["--report", "data.yaml"], "HTML file"),
        (["--split", "test"], "no test images"),
        (["--no-defect", "crak"], "Did you mean 'crack'"),
        (["--fail-on-regression"], "--against"),
    ],
)
def test_invalid_option_names_cause(cli, bundle, tmp_path, options, expected_message):
    result = cli("eval", bundle, make_dataset(tmp_path / "small", make_crack_scores([0.8])), *options)
    assert result.exit_code == 2
    assert expected_message in result.stderr
