"""The inference servers that `export --for` writes files for."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, get_args

from flawline.bundle.writer import BundleWriter
from flawline.export.deepstream import add_deepstream_files
from flawline.export.triton import add_triton_files

Server = Literal["deepstream", "triton"]
SERVERS: tuple[Server, ...] = get_args(Server)


def find_server(bundle_directory: Path) -> Server | None:
    """Return the server whose files an earlier export wrote to `bundle_directory`."""
    return next((server for server in SERVERS if (bundle_directory / server).is_dir()), None)


def add_server_files(bundle: BundleWriter, server: Server) -> None:
    """Write the server's directory, and append the gate result of its graph to the manifest."""
    result = add_deepstream_files(bundle) if server == "deepstream" else add_triton_files(bundle)
    bundle.update_manifest(gate=[*bundle.manifest.gate, result])
