"""Files on a web server, which may want a signature and may offer neither listings nor ranges."""

import errno
import json
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import aiohttp
import yarl
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem
from fsspec.spec import AbstractBufferedFile

from dmapdist.errors import redact
from dmapdist.storage.roots import ROOT, members

_ZARR_ROOTS = ("zarr.json", ".zmetadata", ".zgroup", ".zarray")
_PART, _BEYOND_THE_END = 206, 416
_ERRORS = {
    400: errno.EINVAL, 401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT,
    414: errno.ENAMETOOLONG,
}  # fmt: skip
_KEPT_AS_TYPED = "%/:?@!$&'()*+,;=[]"


class WebFileSystem(HTTPFileSystem):
    """Its paths hold neither password nor query. Those are added to each request, and so reach no message."""

    def __init__(self, login: str = "", query: str = "", **options: Any) -> None:
        super().__init__(**options)
        self._login, self._query = login, query

    @classmethod
    def of(cls, url: str, options: dict[str, Any]) -> tuple["WebFileSystem", str]:
        parts = urlsplit(url)
        login, at, host = parts.netloc.rpartition("@")
        path = f"{parts.scheme}://{host}{parts.path}"
        if redact(url).partition("?")[0].partition("#")[0].partition("://")[2] != host + parts.path:
            raise ValueError("write a password's '/', '?' and '#' as %2F, %3F and %23")
        return cls(login + at, parts.query, **options), path

    def encode_url(self, url: str) -> yarl.URL:
        """A signature holds only for the very bytes that were signed."""
        whole = url.replace("://", f"://{self._login}", 1) + (self._query and f"?{self._query}")
        return yarl.URL(quote(whole, safe=_KEPT_AS_TYPED), encoded=True)

    @asynccontextmanager
    async def _answer(self, url: str, span: str | None = None) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = self.kwargs.get("headers", {}) | ({"Range": span, "Accept-Encoding": "identity"} if span else {})
        session = await self.set_session()
        try:
            async with session.get(self.encode_url(url), **self.kwargs | {"headers": headers}) as answer:
                self._raise_not_found_for_status(answer, url)
                yield answer
                return
        except aiohttp.ClientError as error:
            reason = redact(str(error))
        raise ConnectionError(reason)

    def _raise_not_found_for_status(self, response: aiohttp.ClientResponse, url: str) -> None:
        if not response.ok and response.status != _BEYOND_THE_END:
            raise OSError(_ERRORS.get(response.status, errno.EIO), f"{response.status} {response.reason}", url)

    async def _cat_file(self, url: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        if start is not None and start == end:
            return b""
        span = None if start is None and end is None else await self._process_limits(url, start, end)
        async with self._answer(url, span) as answer:
            if answer.status == _BEYOND_THE_END:
                return b""
            if answer.status == _PART or span is None:
                return await answer.read()
            content = bytearray()
            while (end is None or end < 0 or len(content) < end) and (block := await answer.content.readany()):
                content += block
            return bytes(content[start:end])

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        """By GET, since a URL is signed for one method."""
        try:
            async with self._answer(url, "bytes=0-0") as answer:
                total = answer.headers.get("Content-Range", "").rpartition("/")[2]
                size = int(total) if total.isdecimal() else answer.content_length if answer.status < _PART else None
                kind = "directory" if answer.url.path.endswith("/") else "file"
                info = {"name": url, "type": kind, "size": size, "partial": total.isdecimal()}
                if kind == "directory" or answer.content_type != "text/html":
                    return info
                failure = None
        except (FileNotFoundError, PermissionError) as error:
            failure = error
        for name in _ZARR_ROOTS:
            if await self._json(f"{url}/{name}") is not None:
                return {"name": url, "type": "directory", "size": 0}
        if failure:
            raise failure
        return info

    async def _exists(self, path: str, **_: Any) -> bool:
        with suppress(FileNotFoundError):
            return bool(await self._info(path))
        return False

    async def _ls(self, url: str, detail: bool = True, **_: Any) -> list[Any]:
        """From the server's page for a folder or, failing that, from a Zarr group's own metadata."""
        url, names = url.rstrip("/"), []
        with suppress(FileNotFoundError, PermissionError):
            links = await self._ls_real(url + "/", detail=False)
            names = [unquote(link.removeprefix(url + "/").removeprefix("./")) for link in links if "?" not in link]
        if not names:
            root = await self._json(f"{url}/{ROOT}") or {}
            arrays = members(root.get("attributes", {})) or (root.get("consolidated_metadata") or {}).get(
                "metadata", {}
            )
            names = [f"{name}/" for name in arrays] or (await self._json(f"{url}/.zmetadata") or {}).get("metadata", [])
        if not names:
            raise FileNotFoundError(errno.ENOENT, "The server lists nothing", url)
        kinds = {name.partition("/")[0]: "directory" if "/" in name else "file" for name in sorted(names)}
        entries = [
            {"name": f"{url}/{name}", "type": kind, "size": None} for name, kind in kinds.items() if name.strip(".")
        ]
        return entries if detail else [entry["name"] for entry in entries]

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        return sync(self.loop, self._ls, path, detail)

    async def _json(self, url: str) -> Any:
        with suppress(FileNotFoundError, PermissionError, ValueError):
            return json.loads(await self._cat_file(url))
        return None

    def _open(self, path: str, mode: str = "rb", block_size: int | None = None, **_: Any) -> Any:
        info = self.info(path)
        if info.get("partial"):
            return _Ranges(self, path, mode, block_size or self.block_size, size=info["size"])
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        sync(self.loop, self._download, path, copy)
        copy.seek(0)
        return copy

    async def _download(self, url: str, file: Any) -> None:
        async with self._answer(url) as answer:
            async for block in answer.content.iter_any():
                file.write(block)


class _Ranges(AbstractBufferedFile):
    def _fetch_range(self, start: int, end: int) -> bytes:
        return self.fs.cat_file(self.path, start=start, end=end)
