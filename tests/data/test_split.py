import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flawline.core.errors import FlawlineError
from flawline.core.image_io import encode_image
from flawline.data.loader import load_dataset
from flawline.data.part_groups import find_part_keys
from flawline.data.split import select_validation_groups
from tests.data.writers import make_image, write_file, write_image, write_yolo

ROW = "0 0.5 0.5 0.25 0.5\n"


def add_labelled_image(root, name, seed=None):
    write_file(root / "classes.txt", "dent")
    write_file((root / name).with_suffix(".txt"), ROW)
    return write_image(root / name, seed)


def get_stems(samples):
    return {sample.path.stem for sample in samples}


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.dictionaries(st.text(max_size=3), st.sets(st.sampled_from("abcd"), min_size=1), min_size=2, max_size=12))
def test_generated_splits_are_not_empty(groups):
    assert set() < select_validation_groups(groups) < set(groups)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.dictionaries(st.text(max_size=3), st.sampled_from("abcd"), min_size=5, max_size=12))
def test_generated_splits_cover_every_class(classes):
    val = select_validation_groups({key: {name} for key, name in classes.items()})
    names = list(classes.values())
    assert {name for key, name in classes.items() if key not in val} == set(names)
    assert {classes[key] for key in val} == {name for name in names if names.count(name) > 1}


def test_generated_split_is_stable_when_images_are_added(tmp_path):
    for index in range(60):
        add_labelled_image(tmp_path, f"m{index}.png")
    original = load_dataset(tmp_path)
    for index in range(60):
        add_labelled_image(tmp_path, f"a{index}.png")
    extended_dataset = load_dataset(tmp_path)
    assert original.made_split and 6 <= len(original.val) <= 18
    assert get_stems(original.val) < get_stems(extended_dataset.val) and get_stems(original.train) < get_stems(
        extended_dataset.train
    )


@pytest.mark.parametrize("copy, same_pixels", [("{}-copy.bmp", True), ("{}.rf.02.png", False)])
def test_generated_split_keeps_duplicates_together(tmp_path, copy, same_pixels):
    for index in range(10, 40):
        add_labelled_image(tmp_path, f"{index}.rf.01.png", index)
        add_labelled_image(tmp_path, copy.format(index), index if same_pixels else -index)
    dataset = load_dataset(tmp_path)
    assert len(dataset.train + dataset.val) == 60
    assert not {stem[:2] for stem in get_stems(dataset.train)} & {stem[:2] for stem in get_stems(dataset.val)}


@pytest.mark.parametrize("suffix", [".png", ".bmp"])
def test_training_image_is_excluded_from_val_and_good(tmp_path, caplog, suffix):
    write_file(write_yolo(tmp_path) / "labels/val/copy.txt", ROW)
    write_file(tmp_path / f"images/val/copy{suffix}", encode_image(make_image("b"), suffix))
    write_image(tmp_path / f"good/again{suffix}", "d")
    dataset = load_dataset(tmp_path)
    assert (get_stems(dataset.train), get_stems(dataset.val), dataset.good) == ({"b", "c", "d"}, {"a"}, [])
    assert "b.png in train, so it is excluded from val" in caplog.text


def test_duplicate_detection_ignores_jpeg_metadata(tmp_path):
    data = add_labelled_image(tmp_path, "train/a.jpg").read_bytes()
    add_labelled_image(tmp_path, "val/b.jpg")
    add_labelled_image(tmp_path, "val/tagged.jpg").write_bytes(data[:2] + b"\xff\xfe\x00\x06note" + data[2:])
    assert get_stems(load_dataset(tmp_path).val) == {"b"}


@pytest.mark.parametrize("paths", ["train: images\nval: images", "train: images"])
def test_single_image_directory_gets_generated_split(tmp_path, paths):
    write_file(write_yolo(tmp_path) / "data.yaml", paths + "\nnames: [dent, scratch]")
    dataset = load_dataset(tmp_path)
    assert dataset.train and dataset.val
    assert sorted([*get_stems(dataset.train), *get_stems(dataset.val)]) == list("abcd")


@pytest.mark.parametrize("split", ["val", "test"])
@pytest.mark.parametrize("use_yaml", [True, False])
def test_declared_split_is_never_divided(tmp_path, split, use_yaml):
    for index in range(10):
        add_labelled_image(tmp_path, f"{split}/{index}.png")
    if use_yaml:
        write_file(tmp_path / "data.yaml", f"{split}: {split}")
    dataset = load_dataset(tmp_path, ["dent"])
    assert len(getattr(dataset, split)) == len(dataset.paths) == 10 and not dataset.made_split
    for arguments in ({}, {"classes": ["dent"], "require_train": True}):
        with pytest.raises(FlawlineError, match="no usable image in a train split"):
            load_dataset(tmp_path, **arguments)


def test_test_split_is_kept_when_train_has_only_good_parts(tmp_path):
    for index in range(6):
        add_labelled_image(tmp_path, f"test/{index}.png")
        write_file(add_labelled_image(tmp_path, f"train/good{index}.png").with_suffix(".txt"), "")
    assert len(load_dataset(tmp_path, ["dent"]).test) == 6


@pytest.mark.parametrize("good_copy", ["images/train/copy.png", "images/val/copy.png", "good/copy.png"])
def test_duplicate_without_boxes_is_not_good_part(tmp_path, good_copy):
    write_image(write_yolo(tmp_path) / good_copy, "a")
    if good_copy.startswith("images"):
        write_file((tmp_path / good_copy.replace("images", "labels")).with_suffix(".txt"), "")
    assert [path.stem for path in load_dataset(tmp_path).paths] == list("bcda")


@pytest.mark.parametrize(
    "make_name",
    [
        lambda part, exposure: f"exp{exposure}_num_{part * 2000 + exposure * 17}",
        lambda part, exposure: f"frame{part * 3 + exposure:04}_exp{exposure}",
        lambda part, exposure: f"SN{part}_exposure{exposure * 500}",
    ],
)
def test_exposures_of_one_part_share_key(make_name):
    parts = {f"/{make_name(part, exposure)}.png": part for part in range(20) for exposure in range(3)}
    keys = find_part_keys({path: path for path in parts})
    assert len(set(keys.values())) == len({(keys[path], part) for path, part in parts.items()}) == 20


def test_magnetic_tile_loads_with_each_tile_in_one_split(shared):
    dataset = load_dataset(shared / "data/magnetic-tile")
    samples = dataset.train + dataset.val
    assert dataset.classes == ["MT_Blowhole", "MT_Break", "MT_Crack", "MT_Fray", "MT_Uneven"]
    assert (len(samples), sum(not len(sample.boxes) for sample in samples)) == (909, 637)  # 4 of 913 masks are blank
    train, val = ([int(stem.split("_")[-1]) for stem in get_stems(split)] for split in (dataset.train, dataset.val))
    assert min(abs(first - second) for first in train for second in val) > 400  # exposures are about 20 apart
