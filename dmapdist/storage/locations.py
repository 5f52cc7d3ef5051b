"""Paths and URLs, with the options that reach them."""

import os
import re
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

    def remove(self) -> None:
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
