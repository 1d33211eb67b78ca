import json

from flawline import Detector
from flawline.data.loader import load_dataset


def test_detector_gives_verdicts_that_claim_was_made_on(cli, bundle_copy, demo):
    result = cli("eval", bundle_copy, demo, "--max-escape", "25%", "--max-false-reject", "100%", "--json")
    assert result.exit_code == 0, result.output
    document = json.loads(result.stdout)
    assert document["claim_applies"]
    assert document["escape"]["rate"] <= document["single_defect_escape"]["rate"] < document["claim"]["bound"] <= 0.25
    with Detector(bundle_copy) as detector:
        assert detector.claim
        defective = [sample.path for sample in load_dataset(demo).val if len(sample.boxes)]
        assert document["escape"]["parts"] == len(defective)
        assert set(document["escaped"]) == {str(path) for path in defective if detector(path).verdict == "pass"}
