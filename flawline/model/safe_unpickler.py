"""Reading a `torch.save` file without importing or calling anything that its pickle names."""

from __future__ import annotations

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from flawline.core.errors import FlawlineError

MAX_BYTES = 4 << 30  # unpacked; YOLOv8x with its optimizer takes about a quarter of this
_DTYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class PickleStub:
    """Replaces any class or function in a pickle. It stores the object's state in `fields` and has no behavior."""

    kind = ""  # the class or function name in the pickle
    fields: dict[str, Any] = {}  # noqa: RUF012 (replaced, never changed)

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __call__(self, *arguments: object) -> PickleStub:
        return PickleStub()

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.fields = state

    def __setitem__(self, key: object, value: object) -> None:
        pass

    @property
    def children(self) -> list[PickleStub]:
        """The submodules of a pickled `nn.Module`."""
        return list(self.fields["_modules"].values())

    def find_child(self, name: str) -> PickleStub | None:
        return self.fields["_modules"].get(name)

    def get_child(self, *names: str) -> PickleStub:
        """Return the submodule at the path `names`. Raises KeyError if there is none."""
        module = self
        for name in names:
            module = module.fields["_modules"][name]
        return module


class _StubUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, entry: str) -> None:
        super().__init__(archive.open(entry))
        self._archive = archive
        self._directory = entry[: -len("data.pkl")]
        self._storages: dict[str, torch.Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, size, stride, *_: storage.as_strided(size, stride, offset)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("PickleStub", (PickleStub,), {"kind": name})

    def persistent_load(self, reference: Any) -> torch.Tensor:
        _, storage, key, *_ = reference
        if key not in self._storages:
            content, dtype = bytearray(self._archive.read(f"{self._directory}data/{key}")), _DTYPES[storage.kind]
            self._storages[key] = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        return self._storages[key]


def read_archive(path: Path) -> Any:
    """Return the file's plain data and tensors, with a `PickleStub` for every other object."""
    if not path.is_file():
        raise FlawlineError("is a directory" if path.is_dir() else "does not exist", "Give a .pt checkpoint.", path)
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to over {MAX_BYTES >> 30} GiB")
            entries = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            if not entries:
                raise ValueError("it holds no data.pkl")
            return _StubUnpickler(archive, entries[0]).load()
    except Exception as error:  # a damaged pickle can raise anything
        raise FlawlineError(
            f"is not a PyTorch checkpoint, or is damaged ({error})", "Give the .pt file that training wrote.", path
        ) from error
