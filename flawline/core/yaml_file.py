"""Reading a YAML file that a user wrote."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from flawline.core.errors import FlawlineError

MAX_YAML_BYTES = 1_000_000


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text, so that a class may be called `no` or `007`, and rejects a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        mapping = super().construct_mapping(node, deep)
        keys = set()
        for key_node, _ in node.value:
            if key_node.value in keys:
                raise ValueError(f"the key {key_node.value!r} is repeated on line {key_node.start_mark.line + 1}")
            keys.add(key_node.value)
        return mapping


def read_yaml_mapping(path: Path, remedy: str) -> dict[str, Any]:
    """The top-level mapping of the file, with every scalar as text. Raises FlawlineError with `remedy` otherwise."""
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_YAML_BYTES + 1)
        if len(content) > MAX_YAML_BYTES:
            raise ValueError(f"it is above the limit of {MAX_YAML_BYTES:,} bytes")
        document = yaml.load(content, _TextLoader)
        if not isinstance(document, dict):
            raise ValueError("it holds no `key: value` lines")
    except OSError as error:
        raise FlawlineError(f"cannot be read: {error.strerror}", "Check the path and its permissions.", path) from error
    except yaml.MarkedYAMLError as error:
        location = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise FlawlineError(f"cannot be parsed{location}: {error.problem}", remedy, path) from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise FlawlineError(f"cannot be parsed: {' '.join(str(error).split())}", remedy, path) from error
    return document
