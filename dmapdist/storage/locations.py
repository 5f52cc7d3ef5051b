"""Paths and URLs, with the options that reach them."""

import os
import posixpath
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import fsspec
import zarr.storage
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import Store

from dmapdist.errors import SettingsError


@dataclass(frozen=True)
class Location:
    """An absolute path or a URL. It prints without credentials."""

    url: str = field(repr=False)
    options: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, address: str | os.PathLike[str], options: dict[str, Any] | None = None) -> "Location":
        location = cls(os.fspath(address).rstrip("/") or os.fspath(address), options or {})
        # Workers need not share the caller's working folder.
        return cls(location.path) if location.is_local else location

    @property
    def filesystem(self) -> fsspec.AbstractFileSystem:
        return self._resolve()[0]

    @property
    def path(self) -> str:
        return self._resolve()[1]

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    def exists(self) -> bool:
        self.filesystem.invalidate_cache()
        return self.filesystem.exists(self.path)

    @property
    def is_bucket(self) -> bool:
        """Its siblings would be other buckets, which may be other people's."""
        return not self.is_local and "/" not in self.path.rstrip("/")

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    def children(self) -> list[str]:
        """The names directly inside, sorted. Nothing, for a file or a place that does not exist."""
        self.filesystem.invalidate_cache()
        try:
            paths = [path.rstrip("/") for path in self.filesystem.ls(self.path, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted({posixpath.basename(path) for path in paths if path != self.path.rstrip("/")})

    def read(self) -> bytes | None:
        try:
            return self.filesystem.cat_file(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, data: bytes | memoryview) -> None:
        """Write a whole file. Neither a crash nor a second writer exposes half of one."""
        if not self.is_local:
            self.filesystem.pipe_file(self.path, bytes(data))
            return
        partial = f"{self.path}.{uuid.uuid4().hex}"
        with open(partial, "wb") as file:
            file.write(data)
        os.replace(partial, self.path)

    def make_folder(self) -> None:
        if self.is_local:
            os.makedirs(self.path, exist_ok=True)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if self.exists():
                self.filesystem.rm(self.path, recursive=True)

    def sibling(self, suffix: str) -> "Location":
        return Location(self.url + suffix, self.options)

    def store(self, read_only: bool) -> Store:
        if self.is_local:
            return zarr.storage.LocalStore(self.path, read_only=read_only)
        return zarr.storage.FsspecStore.from_url(self.url, self.options, read_only=read_only)

    def __truediv__(self, name: str) -> "Location":
        return self.sibling("/" + name)

    def __str__(self) -> str:
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self.url) if "://" in self.url else self.url

    def _resolve(self) -> tuple[fsspec.AbstractFileSystem, str]:
        try:
            return fsspec.url_to_fs(self.url, **self.options)
        except (ImportError, ValueError) as error:
            raise SettingsError(f"Cannot use {self}: {error}") from error
