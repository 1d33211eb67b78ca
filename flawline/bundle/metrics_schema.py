"""What a bundle records of its accuracy on labelled images, and its escape claim."""

from __future__ import annotations

from typing import Dict, Iterable, List, Literal, Optional, Tuple

from msgspec import field

from flawline.core.schema import Record
from flawline.core.tiling import TileGrid

RecallStatus = Literal["kept", "lost", "unproven"]  # "unproven": too few labels for the test


class Interval(Record, frozen=True):
    """An estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


class ClassRecall(Record, frozen=True):
    """One class's recall at the bundle's thresholds, for the reference model (`before`) and the candidate."""

    boxes: int
    before: float
    after: float
    loss: Interval
    status: RecallStatus


class Comparison(Record, frozen=True):
    """Two models on the same labelled images, paired by image. Values are fractions, not points."""

    images: int
    map50: Tuple[float, float]  # reference, candidate
    map50_95: Tuple[float, float]
    loss: Interval  # of mAP50-95
    classes: List[ClassRecall]


class Rate(Record, frozen=True):
    """The number of parts with a wrong verdict."""

    count: int
    parts: int
    rate: Optional[float]  # None without parts
    bound: Optional[float]  # one-sided, at 95% confidence; None where no bound is valid
    note: str  # why the bound is missing, or is larger than `count` alone implies


class ClassBound(Record, frozen=True):
    """A bound, at 95% confidence, on the probability that a part with one defect of a class passes."""

    bound: float
    parts: int  # parts with a defect of the class in the sample


class LargeFrames(Record, frozen=True):
    """The (height, width) of the frames that one network input could not hold, by how they were inspected."""

    one_pass: List[Tuple[int, int]] = field(default_factory=list)  # or in strips
    tiled: List[Tuple[int, int]] = field(default_factory=list)

    @classmethod
    def from_grids(cls, grids: Iterable[TileGrid]) -> LargeFrames:
        """Each grid covers a whole frame."""
        large_grids = [grid for grid in grids if grid.is_one_pass or len(grid.windows) > 1]
        one_pass, tiled = (
            sorted({(grid.windows[-1][3], grid.windows[-1][2]) for grid in large_grids if grid.is_one_pass == mode})
            for mode in (True, False)
        )
        return cls(one_pass, tiled)

    def covers(self, other: LargeFrames) -> bool:
        """Whether `other` has these frames' mode; where both occur here, one pass for exactly the same sizes.

        One pass and tiles give different detections, so a rate that was measured with one does not hold for the other.
        """
        if not (self.one_pass or self.tiled):
            return True
        return all(size in self.one_pass or not self.tiled for size in other.one_pass) and all(
            self.tiled and size not in self.one_pass for size in other.tiled
        )


class Claim(Record, frozen=True):
    """A bound on the escape rate. It holds only for the graphs, thresholds and rules that it was made with."""

    max_escape: float
    bound: float  # at 95% confidence
    parts: int  # defective parts in the sample
    keys: Dict[str, str]  # `Manifest.compute_settings_key` of each precision that it covers
    threshold: float = 0.0  # the lowest of the defect classes
    false_reject_bound: Optional[float] = None  # None without good parts that are independent of the model
    backend: str = ""  # on which the scores were measured
    group: Optional[str] = None  # the pattern that grouped images into parts
    sample: str = ""  # space-separated hashes of the images that the thresholds were selected on
    # True: `bound` is for a part with one defect. False (format 1): for parts with as many defects as the sample's.
    single_defect: bool = False
    classes: Dict[str, ClassBound] = field(default_factory=dict)  # those with a bound of their own
    conf: List[float] = field(default_factory=list)  # the selected threshold of each class
    max_false_reject: Optional[float] = None
    covers_cpu_int8: bool = True  # False if only the INT8 graph that TensorRT runs was measured
    large_frames: Dict[str, LargeFrames] = field(default_factory=dict)  # of the sample, by `get_measured_graph`

    def __repr__(self) -> str:
        false_reject_bound = self.false_reject_bound and round(self.false_reject_bound, 5)
        return (
            f"Claim(max_escape={self.max_escape:g}, bound={self.bound:.4g}, single_defect={self.single_defect}, "
            f"parts={self.parts}, false_reject_bound={false_reject_bound}, precisions={list(self.keys)})"
        )


class ClassAccuracy(Record, frozen=True):
    """One class. A value is None where the sample has nothing to measure it on."""

    name: str
    boxes: int
    precision: Optional[float]  # this and `recall` are at the bundle's thresholds and IoU 0.5
    recall: Optional[float]
    ap50: Optional[float]
    ap50_95: Optional[float]
    ap_by_size: Dict[str, Optional[float]]  # AP50-95 on "small", "medium" and "large" boxes
    single_defect_escape: Optional[Rate] = None  # None for a no-defect class, and in format 1
    false_rejects: int = 0  # good parts that break this class's rule


class CurvePoint(Record, frozen=True):
    """The rates at one threshold shared by all defect classes."""

    threshold: float
    escape: Optional[float]
    false_reject: Optional[float]
    single_defect_escape: Optional[float] = None


class Evaluation(Record, frozen=True):
    """One precision on labelled images. Values are fractions, not points."""

    images: int
    map50: float
    map50_95: float
    recall: float  # of the defect boxes, at the bundle's thresholds
    classes: List[ClassAccuracy]
    confusion: List[List[int]]  # [labelled class][detected class]; the last row and column are the background
    escape: Rate  # defective parts of the sample that pass, whatever their number of defects
    false_reject: Rate  # good parts that fail or are refused
    curve: List[CurvePoint]
    backend: str
    data: str  # a description of the dataset and split
    single_defect_escape: Optional[Rate] = None  # one random defect of each defective part; None in format 1
    refused_images: int = 0  # that break the input contract or fail the image-quality check
    validation_boxes: Optional[int] = None  # labels in the split that selected the checkpoint, if known
    contradictions: List[str] = field(default_factory=list)  # how this sample contradicts the bundle's claim
    large_frames: LargeFrames = field(default_factory=LargeFrames)
    anomaly_false_rejects: Optional[int] = None  # good parts with an anomaly; None without an anomaly head
    anomaly_rejects: Optional[int] = None  # defective parts with an anomaly

    def __repr__(self) -> str:
        return f"Evaluation(images={self.images}, map50={self.map50:.4f}, map50_95={self.map50_95:.4f})"
