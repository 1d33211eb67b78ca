"""Fuzz test: a mutated label file gives a valid dataset or a FlawlineError."""

import random
import re

import msgspec
import pytest

from flawline.core.errors import FlawlineError
from flawline.data.loader import load_dataset
from flawline.data.statistics import summarize_dataset
from flawline.data.validation import validate_dataset
from tests.data.writers import FORMATS

REPLACEMENTS = [
    *rb'null true [] {} [[]] "" "\ud800" "\u0000" NaN -Infinity 1e999 1e-320 -1 0 ../.. ~x &a *a !!set : < ]'.split(),
    *(b"", b"\n", b"\0", b"\xff", b"9" * 400, b"x" * 5000, b"[" * 1200),
]


def mutate_bytes(rng, data):
    tokens = re.split(rb'("[^"]*"|[\w./]+)', data)
    for _ in range(rng.randint(1, 2)):
        index = rng.randrange(len(tokens)) | (rng.random() < 0.8)  # odd indices are values
        tokens[index : index + 1] = [rng.choice(rng.choice([REPLACEMENTS, REPLACEMENTS, tokens]))]
    return b"".join(tokens)


@pytest.mark.parametrize("writer", FORMATS)
def test_mutated_label_files_load_or_raise_flawline_error(tmp_path, writer):
    files = sorted(
        path
        for path in writer(tmp_path).rglob("*.*")
        if path.suffix != ".png" or "mask" in str(path.relative_to(tmp_path))
    )
    rng, outcomes = random.Random(0), set()
    for _ in range(40):
        file = rng.choice(files)
        original = file.read_bytes()
        file.write_bytes(mutate_bytes(rng, original))
        try:
            msgspec.json.encode(summarize_dataset(validate_dataset(tmp_path)))
            dataset = load_dataset(tmp_path)
            for sample in dataset.train + dataset.val:
                assert ((sample.boxes >= 0) & (sample.boxes <= 1)).all()
                assert (sample.boxes[:, :2] < sample.boxes[:, 2:]).all()
                assert set(sample.class_ids) <= set(range(len(dataset.classes)))
            outcomes.add("read")
        except FlawlineError:
            outcomes.add("refused")
        file.write_bytes(original)
    assert "refused" in outcomes
