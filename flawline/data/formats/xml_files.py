"""XML parsing for the Pascal VOC and CVAT readers."""

from __future__ import annotations

import re
from contextlib import suppress
from xml.etree import ElementTree

from flawline.data.directory import read_label_bytes


def contains_element(path: str, tag: str) -> bool:
    """Whether the file has a start tag of this name. It is not parsed, so a truncated file is still detected."""
    with suppress(OSError, ValueError):
        return bool(re.search(rb"(?i)<(\w+:)?%b[\s>]" % tag.encode(), read_label_bytes(path).replace(b"\0", b"")))
    return False


def parse_xml(path: str) -> ElementTree.Element:
    """The root element, with every tag in lower case and without its namespace. Raises ValueError if malformed."""
    content = read_label_bytes(path)
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise ValueError("it defines XML entities, which can expand without limit")
    try:
        root = ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(str(error)) from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def parse_number(field_name: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{field_name} is {text[:60]!r}, but must be a number such as 12 or 12.5") from None
