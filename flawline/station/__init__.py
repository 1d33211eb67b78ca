"""The long-running line service behind `flawline serve`: cameras in, one verdict for each part out to a PLC."""
