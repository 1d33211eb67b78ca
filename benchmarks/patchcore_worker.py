"""Runs in Anomalib's environment: fits its PatchCore with ResNet-18 to good images, and scores other images.

python patchcore_worker.py TASK.json RESULT.json
"""

import json
import sys
import time
from pathlib import Path

import torch
from anomalib.data.utils import read_image
from anomalib.models import Patchcore

CORESET_SIZE = 2560  # patches


def main(task_path, result_path):
    task = json.loads(Path(task_path).read_text())
    transform = Patchcore.configure_pre_processor(image_size=(task["size"],) * 2).transform
    model = Patchcore(backbone="resnet18").model.train()
    start_time = time.perf_counter()
    for path in task["fit"]:
        model(transform(read_image(path, as_tensor=True))[None])
    model.subsample_embedding(CORESET_SIZE / sum(map(len, model.embedding_store)))
    fit_seconds, scores, durations = time.perf_counter() - start_time, {}, []
    model.eval()
    for path in task["test"]:
        image = transform(read_image(path, as_tensor=True))[None]
        start_time = time.perf_counter()
        scores[path] = float(model(image).pred_score)
        durations.append(time.perf_counter() - start_time)
    ms = 1000 * sorted(durations)[len(durations) // 2]
    Path(result_path).write_text(json.dumps({"scores": scores, "ms": ms, "fit_seconds": fit_seconds}))


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
