from pathlib import Path

from flawline.calib.image_attributes import ImageAttributes
from flawline.calib.image_selection import select_images, select_stratified


def make_attributes(index, class_ids=(0,), size="medium", brightness=100):
    sizes = frozenset([size] if class_ids else [])
    return ImageAttributes(Path(f"{index}.png"), frozenset(), frozenset(class_ids), sizes, brightness)


def test_selection_includes_rare_groups():
    rare = [
        make_attributes("class", [1]),
        make_attributes("size", size="tiny"),
        make_attributes("dark", brightness=5),
        make_attributes("good", []),
    ]
    selected, coverage = select_images(
        [*map(make_attributes, range(2000)), *rare], 8, ["common", "rare", "absent"], labelled=True
    )
    assert len(selected) == 8 and set(rare) <= set(selected)
    assert coverage.classes == {"common": (6, 2002), "rare": (1, 1), "absent": (0, 0)}
    assert (coverage.sizes["tiny"], coverage.brightness["darkest"], coverage.good) == ((1, 1), (1, 1), (1, 1))


def test_selection_exceeds_count_to_cover_all_groups():
    assert sorted(select_stratified([[group] for group in "abcde"], 2)) == [0, 1, 2, 3, 4]


def test_selection_returns_all_items_below_count():
    assert sorted(select_stratified([["a"]] * 4, 128)) == [0, 1, 2, 3]
