"""The bundle's on-disk format, and the policy that selects its precisions."""
