"""The base of everything that is stored as JSON."""

import msgspec


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Plain data, checked against its annotations when read."""
