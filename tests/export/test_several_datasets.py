import shutil

from flawline.bundle.bundle import Bundle
from flawline.data.loader import load_dataset


def test_export_joins_yolo_and_csv_datasets(run_export, demo, small_demo, tmp_path):
    source, directory = load_dataset(demo), tmp_path / "csv"
    directory.mkdir()
    rows = ["filename,split,class,xmin,ymin,xmax,ymax"]
    samples = [sample for sample in source.val[12:] if len(sample.boxes)][:4]
    for sample in samples:
        shutil.copy(sample.path, directory)
        labels = sample.get_pixel_labels(sample.size_hw)
        for box, class_id in zip(labels.boxes, labels.class_ids):
            rows.append(",".join(map(str, (sample.path.name, "val", source.classes[class_id], *box))))
    (directory / "boxes.csv").write_text("\n".join(rows))
    result = run_export(tmp_path / "bundle", "--data", directory)
    assert result.exit_code == 0, result.output
    accuracy = Bundle.open(tmp_path / "bundle").manifest.accuracy["fp32"]
    defective_count = sum(len(sample.boxes) > 0 for sample in load_dataset(small_demo).val)
    assert accuracy.escape.parts == defective_count + len(samples) and accuracy.recall > 0.9
