import base64
import re
import shutil
import subprocess

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from flawline.bundle.bundle import Bundle
from flawline.bundle.manifest import Provenance
from flawline.bundle.metrics_schema import ClassAccuracy, Evaluation, Rate
from flawline.core.postprocess import Thresholds
from flawline.quality.confidence_bounds import compute_upper_bound
from flawline.quality.report.render import render_report
from flawline.quality.usability import assess_usability
from flawline.runtime.verification import verify_backend
from tests.fakes.backend import FakeBackend, make_bundle, make_crack_scores, make_dataset, write_images

pytestmark = pytest.mark.usefixtures("fake_backend")


def gate_and_render(writer):
    writer.update_manifest(gate=[verify_backend(writer, FakeBackend, name) for name in writer.manifest.precisions])
    return render_report(writer)


def get_headline(page):
    return re.search("<h1>(.*)</h1>", page)[1]


def make_rate(count, parts):
    return Rate(
        count, parts, count / parts if parts else None, compute_upper_bound(count, parts) if parts else None, ""
    )


def make_evaluation(class_escapes, false_rejects=(0, 100)):
    sizes = dict.fromkeys(["small", "medium", "large"])
    classes = [ClassAccuracy(name, 9, 1, 1, 1, 1, sizes, make_rate(*counts)) for name, counts in class_escapes.items()]
    escape = make_rate(*np.sum(list(class_escapes.values()), axis=0).tolist())
    confusion = np.ones((len(classes) + 1,) * 2, int).tolist()
    return Evaluation(9, 1, 1, 1, classes, confusion, escape, make_rate(*false_rejects), [], "fake", "data", escape)


@pytest.fixture
def claimed_bundle(cli, tmp_path):
    directory = make_bundle(tmp_path / "bundle").directory
    data = make_dataset(
        tmp_path / "data", {**make_crack_scores([0.8] * 58), "weak": [(0.04, 0)], "two": [(0.9, 0)] * 2}
    )
    good = write_images(tmp_path / "good", {f"g{index}": [(0.04 if index else 0.9, 0)] for index in range(30)}, 500)
    assert cli("eval", directory, data, "--good", good, "--max-escape", "10%").exit_code == 0
    return directory


@pytest.mark.parametrize(
    ("class_escapes", "false_rejects", "expected"),
    [
        ({"a": (0, 50), "b": (0, 50)}, (3, 100), "Usable for a and b."),
        ({"a": (0, 50), "b": (9, 30), "c": (0, 3)}, (3, 100), "Usable for a, but not for b; unproven for c."),
        ({"a": (0, 20), "b": (0, 20)}, (3, 100), "Usable for the tested mix of defects; unproven for a and b."),
        ({"a": (0, 50)}, (63, 100), "Unusable for any class: it rejects 63% of good parts."),
        ({"a": (20, 50)}, (0, 100), "Unusable: 40% of parts with one defect would pass."),
        ({"a": (0, 50)}, (0, 0), "Not proven usable, as no good part was tested; escapes are low for a."),
        ({"a": (0, 5)}, (0, 100), "Not proven usable: 5 defective parts are too few to tell."),
    ],
)
def test_usability_sentence_names_classes(class_escapes, false_rejects, expected):
    assert assess_usability(make_evaluation(class_escapes, false_rejects), None).sentence == expected


def test_report_without_data_has_provenance_and_no_external_resources(tmp_path):
    writer = make_bundle(tmp_path)
    writer.update_manifest(provenance=Provenance("best.pt", "0" * 64, "2026-03-04T05:06:07Z", "1.2.3"))
    page = gate_and_render(writer)
    assert get_headline(page) == "Not proven usable: its accuracy has not been measured."
    assert "Exported from best.pt on 2026-03-04 by flawline 1.2.3" in page
    assert "lost, within tolerance" in page
    assert "stem.conv" in page
    assert not re.search(r'<script|<link|url\(|(?:src|href)="(?!data:|#)', page)


def test_report_of_bundle_without_golden_detections_is_unusable(tmp_path):
    assert get_headline(gate_and_render(make_bundle(tmp_path, golden=()))).startswith("Unusable until it is verified")


def test_report_shows_failures_of_gate(tmp_path):
    page = gate_and_render(make_bundle(tmp_path, int8_gain=0.1))
    assert get_headline(page) == "Unusable: the exported model does not match the trained model."
    assert "INT8 on fake" in page
    assert page.count('<span class="tag bad">lost</span>') == 3


def test_report_escapes_class_names(tmp_path):
    page = gate_and_render(make_bundle(tmp_path, classes=['<img src=x onerror="a()">', "傷 {{ 7 * 7 }}"]))
    assert "<img" not in page
    assert "&lt;img src=x" in page
    assert "傷 {{ 7 * 7 }}" in page


@pytest.mark.parametrize(("box_count", "is_warned"), [(7, True), (500, False)])
def test_report_warns_of_few_validation_boxes(tmp_path, box_count, is_warned):
    writer, evaluation = make_bundle(tmp_path), make_evaluation({"crack": (0, 50), "seam": (0, 50)})
    writer.update_manifest(accuracy={"fp32": replace(evaluation, validation_boxes=box_count)})
    assert (f"Only {box_count} validation boxes" in render_report(writer)) == is_warned


def test_report_size_is_linear_in_class_count(tmp_path):
    writer, page_sizes = make_bundle(tmp_path), []
    for class_count in (50, 500):
        names = [f"class{index}" for index in range(class_count)]
        accuracy = {"fp32": make_evaluation(dict.fromkeys(names, (0, 50)))}
        writer.update_manifest(classes=names, thresholds=Thresholds([0.25] * class_count, 0.7, []), accuracy=accuracy)
        page_sizes.append(len(render_report(writer)))
    assert page_sizes[1] < 10 * page_sizes[0]


def test_report_keeps_crops_of_mistakes_without_dataset(claimed_bundle, tmp_path):
    shutil.rmtree(tmp_path / "data")
    page = render_report(Bundle.open(claimed_bundle))
    assert get_headline(page) == "Usable for crack; unproven for seam."
    crops = dict(re.findall(r'aria-label="([^"]+ in [^"]+)">\s*<image href="data:image/jpeg;base64,([^"]+)"', page))
    assert list(crops) == ["escape in weak.png", "false reject in g0.png", "missing label in two.png"]
    crop = cv2.imdecode(np.frombuffer(base64.b64decode(crops["false reject in g0.png"]), np.uint8), cv2.IMREAD_COLOR)
    assert crop[36, 36, 0] == pytest.approx(0.9 * 250, abs=5)


def test_report_does_not_show_claim_for_other_settings(cli, claimed_bundle, tmp_path):
    cli("eval", claimed_bundle, tmp_path / "data", "--no-defect", "seam")
    page = (claimed_bundle / "report.html").read_text()
    assert "Does not apply" in page
    assert not get_headline(page).startswith("Usable")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_browser_renders_headline_first_and_loads_crops(claimed_bundle, tmp_path):
    report = shutil.move(claimed_bundle / "report.html", tmp_path / "report.html")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    files = [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'page.png'}", f"file://{report}"]
    command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--window-size=1100,2400", *offline, *files]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    screenshot = cv2.imread(str(tmp_path / "page.png")).astype(int)
    assert (screenshot[:200].min(axis=2) < 250).mean() > 0.3  # the headline's tinted box
    assert (np.abs(screenshot - (225, 0, 0)).max(axis=2) <= 8).sum() > 3000  # the fake's crack with score 0.9
