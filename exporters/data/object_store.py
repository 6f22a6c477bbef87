"""An append-only sequence of pickled objects in a file, for data that must not accumulate in memory."""

import os
import pickle
import struct
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Generic, Self, TypeVar

ValueT = TypeVar("ValueT")
SIZE_HEADER = struct.Struct("<Q")


class ObjectStore(Generic[ValueT]):
    """Keeps only each object's offset in memory. The file closes at the end of a `with` block, or with the store."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        weakref.finalize(self, stream.close)
        self.offsets = array("Q")
        while header := stream.read(SIZE_HEADER.size):
            self.offsets.append(stream.tell())
            stream.seek(SIZE_HEADER.unpack(header)[0], os.SEEK_CUR)

    @classmethod
    def create_file(cls, path: Path) -> Self:
        return cls(path.open("w+b"))

    @classmethod
    def create_temporary_file(cls, directory: Path | None = None) -> Self:
        return cls(tempfile.TemporaryFile(dir=directory))

    @classmethod
    def open_file(cls, path: Path) -> Self:
        return cls(path.open("rb"))

    def append(self, value: ValueT) -> int:
        """Store `value`, and return its index."""
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self.offsets.append(self.stream.seek(0, os.SEEK_END) + SIZE_HEADER.size)
        self.stream.write(SIZE_HEADER.pack(len(data)))
        self.stream.write(data)
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> ValueT:
        self.stream.seek(self.offsets[index])
        return pickle.load(self.stream)

    def __iter__(self) -> Iterator[ValueT]:
        return map(self.__getitem__, range(len(self)))

    def __len__(self) -> int:
        return len(self.offsets)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stream.close()
