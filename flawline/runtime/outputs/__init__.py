"""The files that a stream writes: logs, annotated images, pre-labels and an archive for relabelling."""
