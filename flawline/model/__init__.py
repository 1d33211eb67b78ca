"""The network, its checkpoints and the Ultralytics importer."""
