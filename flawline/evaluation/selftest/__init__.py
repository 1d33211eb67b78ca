"""`flawline selftest`: one report on how a bundle builds, verifies, scores and runs on this GPU."""
