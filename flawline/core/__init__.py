"""The shared vocabulary: boxes, detections, images, the bundle and its manifest, errors and safe writes."""
