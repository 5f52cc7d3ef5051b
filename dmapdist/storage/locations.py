"""Paths and URLs, with the options that reach them. A name is never a pattern, and no listing is cached."""

import errno
import os
import re
import shutil
import uuid
from asyncio import to_thread
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import Store
from zarr.storage import LocalStore

from dmapdist.errors import DmapError, SettingsError, TransientError, exit_code, redact

_SCHEME = re.compile(r"([a-z][\w+:.-]*)://", re.IGNORECASE)
_WEB = ("http", "https")
_REQUESTS_AT_ONCE = 16
_LONGEST_S3_KEY = 1024
_ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_ABSENT = (FileNotFoundError, NotADirectoryError)


@dataclass(frozen=True)
class Location:
    """An absolute path or a URL. It prints without credentials."""

    url: str = field(repr=False)
    options: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, address: str | os.PathLike[str], options: dict[str, Any] | None = None) -> "Location":
        url = re.sub(r"^(file|local)://", "", os.fspath(address))
        if not _SCHEME.match(url):
            # Workers need not share the caller's working folder.
            return cls(Path(os.path.expanduser(url)).absolute().as_posix())
        place, query = cls(url)._split()
        return cls(place.rstrip("/") + query, options or {})

    @property
    def protocol(self) -> str:
        return match[1].lower() if (match := _SCHEME.match(self.url)) else "file"

    @property
    def filesystem(self) -> fsspec.AbstractFileSystem:
        """For libraries that take one. Its ``rm``, ``copy`` and ``cat`` take names for patterns."""
        return self._resolve()[0]

    @property
    def path(self) -> str:
        """Within the ``filesystem``, and without credentials or a signature."""
        return self._resolve()[1]

    @property
    def name(self) -> str:
        return self._split()[0].rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return self.protocol == "file"

    @property
    def is_web(self) -> bool:
        return self.protocol in _WEB

    @property
    def is_bucket(self) -> bool:
        """Its siblings would be other buckets, which may be other people's."""
        return not self.is_local and "/" not in self.path.rstrip("/")

    def resolved(self) -> "Location":
        """Where its symbolic links lead, even if nothing is there yet."""
        return Location(Path(os.path.realpath(self.url)).as_posix()) if self.is_local else self

    def holds(self, other: "Location") -> bool:
        """Whether ``other`` is this place, or is inside it."""
        ours, theirs = self.resolved(), other.resolved()
        return type(ours.filesystem) is type(theirs.filesystem) and f"{theirs.path}/".startswith(f"{ours.path}/")

    def info(self) -> dict[str, Any] | None:
        """fsspec's ``type``, ``size`` and so on, or None if nothing is there. A denial is an error."""
        with suppress(*_ABSENT), self.reached() as filesystem:
            return filesystem.info(self.resolved().path)
        return None

    def exists(self) -> bool:
        return self.info() is not None

    def is_folder(self) -> bool:
        return (self.info() or {}).get("type") == "directory"

    def children(self) -> list[str]:
        """The names directly inside, sorted. Nothing, for a file or a place that does not exist."""
        with suppress(*_ABSENT), self.reached() as filesystem:
            if self.is_local:
                return sorted(os.listdir(self.url))
            paths = {path.rstrip("/") for path in filesystem.ls(self.path, detail=False)} - {self.path}
            return sorted(path.rpartition("/")[2] for path in paths)
        return []

    def files(self) -> list[str]:
        """The relative paths of all that is inside, at any depth, but for folders. Links are not followed."""
        with suppress(*_ABSENT), self.reached() as filesystem:
            top = self.resolved().path + "/"
            return sorted(path.removeprefix(top) for path in filesystem.find(top[:-1]) if path.startswith(top))
        return []

    def glob(self) -> list["Location"]:
        """The places that match this one as a pattern."""
        with self.reached() as filesystem:
            place, query = self._split()
            front = place.removesuffix(self.path.rpartition("://")[2].lstrip("/"))
            found = [path.rpartition("://")[2].strip("/") for path in filesystem.glob(self.path)]
        return [Location(front + path + query, self.options) for path in found]

    def open(self) -> IO[bytes]:
        """A binary file to read, in which one can seek."""
        with self.reached() as filesystem:
            return open(self.url, "rb") if self.is_local else filesystem.open(self.path, "rb")

    def read(self, start: int | None = None, stop: int | None = None) -> bytes | None:
        """A file's bytes, or None if it does not exist."""
        with suppress(*_ABSENT, IsADirectoryError), self.reached() as filesystem:
            return filesystem.cat_file(self.path, start=start, end=stop)
        return None

    def write(self, data: bytes | memoryview) -> None:
        """Write a whole file. Neither a crash nor a second writer exposes half of one."""
        if not self.is_local:
            with self.reached() as filesystem:
                filesystem.pipe_file(self.path, bytes(data))
            return
        partial = f"{self.url}.{uuid.uuid4().hex}"
        with open(partial, "wb") as file:
            file.write(data)
        os.replace(partial, self.url)

    def make_folder(self) -> None:
        if self.is_local:
            os.makedirs(self.url, exist_ok=True)

    def copy_files(self, names: Sequence[str], target: "Location") -> None:
        """Within one object store."""
        with self.reached() as filesystem:
            self._each(lambda name: filesystem.cp_file((self / name).path, (target / name).path), names)

    def remove(self) -> None:
        """Remove the file or folder, or raise. A symbolic link goes, and what it leads to stays."""
        with suppress(*_ABSENT), self.reached() as filesystem:
            if self.is_local:
                (shutil.rmtree if os.path.isdir(self.url) and not os.path.islink(self.url) else os.unlink)(self.url)
                return
            self._delete(filesystem.find(self.path))

    def remove_files(self, names: Sequence[str]) -> None:
        with self.reached():
            self._delete([(self / name).path for name in names])

    def sibling(self, suffix: str) -> "Location":
        place, query = self._split()
        return Location(place + suffix + query, self.options)

    def store(self, read_only: bool) -> Store:
        return LocalStore(self.url, read_only=read_only) if self.is_local else _RemoteStore(self, read_only)

    @contextmanager
    def reached(self) -> Iterator[fsspec.AbstractFileSystem]:
        """The filesystem. What it raises meanwhile names this place, has the right exit code, and holds no secret."""
        filesystem = self.filesystem
        filesystem.invalidate_cache()
        try:
            yield filesystem
        except Exception as error:
            if self.is_local or isinstance(error, DmapError | MemoryError):
                raise
            explained = self._explain(error)
            try:
                raise explained from None
            finally:
                explained.__context__ = None

    def __truediv__(self, name: str) -> "Location":
        return self.sibling("/" + name)

    def __str__(self) -> str:
        return self.url if self.is_local else redact(self._split()[0])

    def _split(self) -> tuple[str, str]:
        """Only on the web does ``?`` start a query."""
        place, mark, query = self.url.partition("?") if self.is_web else (self.url, "", "")
        return place, mark + query

    def _resolve(self) -> tuple[fsspec.AbstractFileSystem, str]:
        if self.is_local:
            return LocalFileSystem(), self.url
        # As in fsspec, options may be grouped by protocol.
        options = {key: value for key, value in self.options.items() if key not in fsspec.available_protocols()}
        options |= self.options.get(self.protocol, {})
        try:
            if self.is_web:
                from dmapdist.storage.web import WebFileSystem  # needs aiohttp

                return WebFileSystem.of(self.url, options)
            kind = fsspec.get_filesystem_class(self.protocol)
            path = kind._strip_protocol(self.url)
            if re.match(r"[^/]*:.*@|[^/]*@", path):
                raise ValueError("keys in the URL are not accepted. Give them as storage options or in the environment")
            if self.protocol == "s3" and len(path.partition("/")[2].encode()) > _LONGEST_S3_KEY:
                raise ValueError(f"the name is too long, since S3 allows {_LONGEST_S3_KEY} bytes")
            uncached = {"use_listings_cache": False} if kind.async_impl else {}
            return kind(**kind._get_kwargs_from_urls(self.url) | options | uncached), path
        except (ImportError, KeyError, TypeError, ValueError) as error:
            reason = str(error)
        raise SettingsError(f"Cannot use {self}: {reason}.")

    def _explain(self, error: Exception) -> Exception:
        reason = redact(f"{self}: {getattr(error, 'strerror', None) or str(error) or type(error).__name__}")
        if isinstance(error, FileNotFoundError | FileExistsError | NotADirectoryError | IsADirectoryError):
            return type(error)(reason)
        if isinstance(error, TypeError) and self.options:
            return SettingsError(f"Check the storage options ({', '.join(self.options)}) for {reason}")
        if exit_code(error) == TransientError.exit_code:
            return TransientError(f"Cannot reach {reason}")
        return SettingsError(
            f"{'Permission denied for' if isinstance(error, PermissionError) else 'Cannot use'} {reason}"
        )

    def _delete(self, paths: Sequence[str]) -> None:
        """One by one, because a bulk delete hides denials."""
        filesystem = self.filesystem

        def delete(path: str) -> None:
            with suppress(FileNotFoundError):
                filesystem.rm_file(path)

        self._each(delete, paths)
        if paths and not set(paths).isdisjoint(filesystem.find(self.path)):
            raise PermissionError(errno.EACCES, "The store did not carry out a delete", self.path)

    def _each(self, request: Callable[[str], Any], names: Sequence[str]) -> None:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list((pool.map if self.filesystem.async_impl else map)(request, names))  # type: ignore[operator]


class _RemoteStore(Store):
    """Zarr's own deletes by pattern, caches listings, and lets secrets into its errors."""

    supports_writes = supports_deletes = supports_listing = True

    def __init__(self, location: Location, read_only: bool) -> None:
        super().__init__(read_only=read_only)
        self.location = location

    def with_read_only(self, read_only: bool = False) -> "_RemoteStore":
        return _RemoteStore(self.location, read_only)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _RemoteStore) and (self.location, self.read_only) == (other.location, other.read_only)

    def __repr__(self) -> str:
        return str(self.location)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        span = asdict(byte_range) if byte_range else {}
        start = -span["suffix"] if "suffix" in span else span.get("start", span.get("offset"))
        try:
            content = await to_thread(self._at(key).read, start, span.get("end"))
        except SettingsError:
            # Zarr tries the names of both its formats, and a web server may answer "forbidden" for what it lacks.
            if self.location.is_web and key.rpartition("/")[2] in _ZARR_METADATA:
                return None
            raise
        return None if content is None else prototype.buffer.from_bytes(content)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await to_thread(self._at(key).exists)

    async def set(self, key: str, value: Any) -> None:
        self._check_writable()
        await to_thread(self._at(key).write, value.to_bytes())

    async def delete(self, key: str) -> None:
        self._check_writable()
        await to_thread(self._at(key).remove)

    async def delete_dir(self, prefix: str) -> None:
        await self.delete(prefix)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await to_thread(self._at(prefix).children):
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for name in await to_thread(self._at(prefix).files):
            yield f"{prefix.rstrip('/')}/{name}".lstrip("/")

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    def _at(self, key: str) -> Location:
        return self.location / key.strip("/") if key else self.location
