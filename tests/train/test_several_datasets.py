from flawline.core.image_hash import compute_image_hashes
from flawline.core.image_io import list_images, read_image
from flawline.model.checkpoint import load_checkpoint
from tests.data.writers import write_cvat


def test_training_joins_yolo_and_cvat_datasets(train_tiny, tiny_dataset, tmp_path):
    cvat = write_cvat(tmp_path / "cvat")
    checkpoint = load_checkpoint(train_tiny("run", "epochs=1", data=[tiny_dataset, cvat]).best_checkpoint)
    assert len(checkpoint.classes) == 5 and checkpoint.classes[-1] == "dent"  # both have `scratch`
    for directory in (tiny_dataset / "images/train", cvat):
        hashes = (compute_image_hashes(path, read_image(path, 8)) for path in list_images(directory))
        assert any(image_hashes <= checkpoint.training_image_hashes for image_hashes in hashes)
