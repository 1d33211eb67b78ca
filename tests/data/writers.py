"""A small set of labelled images, and a writer for each label format."""

import csv
import io
import json

import numpy as np

from flawline.core.image_io import encode_image
from flawline.data.validation import validate_dataset

WIDTH, HEIGHT = 80, 40
CLASSES = ["dent", "scratch"]
# Each image's boxes as (class, x1, y1, x2, y2) in pixels.
PARTS = {
    "a": [("dent", 10, 5, 30, 15), ("scratch", 40, 20, 78, 24)],
    "b": [("scratch", 0, 0, 8, 40)],
    "c": [("dent", 50, 10, 60, 20), ("dent", 70, 30, 80, 40)],
    "d": [],
}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def get_issue_kinds(data, **options):
    return [issue.kind for issue in validate_dataset(data, **options).issues if issue.kind != "missing class"]


def make_image(seed, size_hw=(HEIGHT, WIDTH)):
    return np.random.default_rng(list(str(seed).encode(errors="replace"))).integers(0, 256, size_hw, np.uint8)


def write_image(path, seed=None):
    return write_file(path, encode_image(make_image(path.stem if seed is None else seed), path.suffix))


def get_boxes_by_stem(dataset):
    """A dataset in the structure of PARTS."""
    return {
        sample.path.stem: sorted(
            (dataset.classes[class_id], *box)
            for class_id, box in zip(sample.class_ids, sample.get_pixel_labels((HEIGHT, WIDTH)).boxes.round(2).tolist())
        )
        for sample in dataset.train + dataset.val + dataset.test
    }


def format_yolo_rows(boxes, polygons=False):
    rows = ""
    for name, *corners in boxes:
        x1, y1, x2, y2 = np.array(corners) / ((WIDTH, HEIGHT) * 2)
        values = (x1, y1, x2, y1, x1, y2) if polygons else ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1)
        rows += f"{CLASSES.index(name)} {' '.join(f'{value:.6f}' for value in values)}\n"
    return rows


def write_yolo(root, images="images/{split}", labels="labels/{split}", polygons=False):
    for (stem, boxes), split in zip(PARTS.items(), ["val", "train", "train", "train"]):
        write_image(root / images.format(split=split) / f"{stem}.png")
        write_file(root / labels.format(split=split) / f"{stem}.txt", format_yolo_rows(boxes, polygons))
    train, val = (images.format(split=split) for split in ("train", "val"))
    write_file(root / "data.yaml", f"train: {train}\nval: {val}\nnc: 2\nnames: [dent, scratch]\n")
    return root


def write_yolo_polygons(root):
    return write_yolo(root, "{split}/images", "{split}/labels", polygons=True)


def write_yolo_lists(root):
    """As CVAT exports it."""
    write_yolo(root, "obj_data", "obj_data")
    (root / "data.yaml").unlink()
    write_file(root / "obj.names", "dent\nscratch\n")
    write_file(root / "train.txt", "".join(f"data/obj_data/{stem}.png\n" for stem in "bcd"))
    write_file(root / "valid.txt", "C:\\work\\obj_data\\a.png\n")
    return root


def write_yolo_flat(root):
    """As LabelImg saves it."""
    write_yolo(root, ".", ".")
    (root / "data.yaml").unlink()
    write_file(root / "classes.txt", "dent\nscratch\n")
    return root


def make_coco_document(parts):
    return {
        "images": [
            {"id": index, "file_name": f"{stem}.png", "width": WIDTH, "height": HEIGHT}
            for index, stem in enumerate(parts)
        ],
        "categories": [{"id": 9, "name": "scratch"}, {"id": 4, "name": "dent"}],
        "annotations": [
            {"image_id": index, "category_id": 4 if name == "dent" else 9, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for index, boxes in enumerate(parts.values())
            for name, x1, y1, x2, y2 in boxes
        ],
    }


def write_coco(root):
    for stem in PARTS:
        write_image(root / "images" / f"{stem}.png")
    write_file(root / "annotations/instances.json", json.dumps(make_coco_document(PARTS), indent=1))
    return root


def make_voc_document(stem, boxes, size=(WIDTH, HEIGHT)):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = "".join(f"<object><name>{name}</name>{box.format(*corners)}</object>\n" for name, *corners in boxes)
    size_element = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n<filename>{stem}.png</filename>\n{size_element}\n{objects}</annotation>\n"


def write_voc(root):
    for stem, boxes in PARTS.items():
        write_image(root / "JPEGImages" / f"{stem}.png")
        write_file(root / "Annotations" / f"{stem}.xml", make_voc_document(stem, boxes))
    return root


def make_labelme_document(stem, shapes):
    return {"shapes": shapes, "imagePath": f"..\\shots\\{stem}.png", "imageWidth": WIDTH, "imageHeight": HEIGHT}


def write_labelme(root):
    for stem, boxes in PARTS.items():
        write_image(root / f"{stem}.png")
        shapes = [
            {"label": name, "points": [[x2, y2], [x1, y1]], "shape_type": "rectangle"} for name, x1, y1, x2, y2 in boxes
        ]
        write_file(root / f"{stem}.json", json.dumps(make_labelme_document(stem, shapes), indent=1))
    return root


def write_mask(path, boxes):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for _, x1, y1, x2, y2 in boxes:
        mask[y1:y2, x1:x2] = 255
    return write_file(path, encode_image(mask))


def write_masks(root):
    for stem, boxes in PARTS.items():
        write_image(root / ("images" if boxes else "good") / f"{stem}.png")
        for name in {box[0] for box in boxes}:
            write_mask(root / "ground_truth" / name / f"{stem}_mask.png", [box for box in boxes if box[0] == name])
    return root


def write_images(root, directory="images", suffix=".png"):
    for stem in PARTS:
        write_image(root / directory / f"{stem}{suffix}")
    return root


def make_cvat_document(shapes_by_stem, meta=""):
    images = "".join(
        f'<image id="{index}" name="{stem}.png" width="{WIDTH}" height="{HEIGHT}">{shapes}</image>\n'
        for index, (stem, shapes) in enumerate(shapes_by_stem.items())
    )
    return f'<?xml version="1.0"?>\n<annotations><version>1.1</version><meta>{meta}</meta>\n{images}</annotations>'


def format_cvat_boxes(boxes):
    return "".join('<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}" z_order="0"/>'.format(*box) for box in boxes)


def write_cvat(root):
    labels = "".join(f"<label><name>{name}</name><type>any</type></label>" for name in CLASSES)
    shapes = {stem: format_cvat_boxes(boxes) for stem, boxes in PARTS.items()}
    write_file(root / "annotations.xml", make_cvat_document(shapes, f"<task><labels>{labels}</labels></task>"))
    return write_images(root)


def make_label_studio_value(name, x1, y1, x2, y2):
    x, y, width, height = (np.array([x1, y1, x2 - x1, y2 - y1]) * 100 / ((WIDTH, HEIGHT) * 2)).tolist()
    return {"x": x, "y": y, "width": width, "height": height, "rotation": 0, "rectanglelabels": [name]}


def make_label_studio_task(stem, values):
    result = [{"original_width": WIDTH, "original_height": HEIGHT, "value": value} for value in values]
    return {"data": {"image": f"/data/upload/1/0a1b2c3d-{stem}.png"}, "annotations": [{"result": result}]}


def make_label_studio_tasks():
    return [
        make_label_studio_task(stem, [make_label_studio_value(*box) for box in boxes]) for stem, boxes in PARTS.items()
    ]


def write_label_studio(root, tasks=None):
    write_file(root / "project-1.json", json.dumps(tasks or make_label_studio_tasks(), indent=1))
    return write_images(root)


def make_label_studio_minimal_tasks():
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    return [
        {
            "image": f"/data/local-files/?d=line%203/images/{stem}.png",
            "annotator": 1,
            "annotation_id": 7,
            **({"label": [{**make_label_studio_value(*box), **size} for box in boxes]} if boxes else {}),
        }
        for stem, boxes in PARTS.items()
    ]


def write_label_studio_minimal(root):
    return write_label_studio(root, make_label_studio_minimal_tasks())


def write_label_studio_csv(root):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["annotation_id", "annotator", "image", "label"])
    writer.writeheader()
    for task in make_label_studio_minimal_tasks():
        writer.writerow({key: json.dumps(value) if key == "label" else value for key, value in task.items()})
    write_file(root / "project-1.csv", text.getvalue())
    return write_images(root)


def write_csv(root):
    """As Roboflow exports it for TensorFlow."""
    lines = ["filename,width,height,class,xmin,ymin,xmax,ymax"]
    for stem, boxes in PARTS.items():
        lines += [",".join(map(str, (f"{stem}.png", WIDTH, HEIGHT, *box))) for box in boxes or [[""] * 5]]
    write_file(root / "_annotations.csv", "\n".join(lines) + "\n")
    return write_images(root)


def write_masks_per_image(root):
    for stem, boxes in PARTS.items():
        for index, box in enumerate(boxes):
            write_mask(root / "masks" / stem / f"{box[0]}_{index}.png", [box])
    write_mask(root / "masks/d/0.png", [])
    return write_images(root)


def write_masks_in_image_directories(root):
    for stem, boxes in PARTS.items():
        write_image(root / stem / "images" / f"{stem}.png")
        for name in CLASSES:
            write_mask(root / stem / "masks" / f"{name}.png", [box for box in boxes if box[0] == name])
    return root


def write_voc_segmentation(root, rectangle_count=0):
    """As CVAT exports polygons. The first `rectangle_count` boxes of each image are XML objects instead."""
    colors = {"dent": (83, 50, 250), "scratch": (255, 221, 51)}  # BGR
    write_file(
        root / "labelmap.txt",
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\ndent:250,50,83::\nscratch:51,221,255::\n",
    )
    write_file(root / "ImageSets/Main/default.txt", "\n".join(PARTS))
    for stem, boxes in PARTS.items():
        write_file(root / f"Annotations/{stem}.xml", make_voc_document(stem, boxes[:rectangle_count]))
        mask = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        for name, x1, y1, x2, y2 in boxes[rectangle_count:]:
            mask[y1:y2, x1:x2] = colors[name]
        for directory in ("SegmentationClass", "SegmentationObject") if mask.any() else ():
            write_file(root / directory / f"{stem}.png", encode_image(mask))
    return write_images(root, "JPEGImages")


FORMATS = [
    write_yolo,
    write_yolo_polygons,
    write_yolo_lists,
    write_yolo_flat,
    write_coco,
    write_voc,
    write_labelme,
    write_masks,
    write_cvat,
    write_label_studio,
    write_label_studio_minimal,
    write_label_studio_csv,
    write_csv,
    write_masks_per_image,
    write_masks_in_image_directories,
    write_voc_segmentation,
]
