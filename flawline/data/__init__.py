"""Dataset loading for every label format, train/validation splits, dataset validation and the demo dataset."""
