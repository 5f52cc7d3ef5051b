"""Cell Ranger's matrices of genes by cells, in HDF5 or Matrix Market files, and Matrix Market files on their own."""

import io
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.io

from dmapdist.errors import InputError
from dmapdist.inputs.compressed import Compressed, Entries, from_entries
from dmapdist.inputs.formats.cells.matrices import (
    HdfArray,
    cells_by_genes,
    counts_step,
    is_projected,
    open_hdf5,
    require_projection,
)
from dmapdist.inputs.formats.request import Format, Opened, Request
from dmapdist.inputs.formats.text.lines import ENCODING, text_blocks
from dmapdist.inputs.matching import listed, take_features
from dmapdist.storage.locations import Location

_MATRIX = re.compile(r"(.*)matrix\.mtx(\.gz)?")
_GENES = "Gene Expression"
_HEAD = re.compile(r"(?:\s*%.*\n)+\s*.*\n?")
_HDF5 = b"\x89HDF\r\n\x1a\n"


def _opened(values: Any, request: Request, cells: Any, features: pd.DataFrame) -> Opened:
    """``features`` has identifiers and perhaps symbols and kinds. As in scanpy, a repeated symbol is numbered."""
    ids, symbols = features[0], features.get(1, features[0])
    repeats = symbols.groupby(symbols).cumcount()
    symbols = symbols.where(repeats == 0, symbols + "-" + repeats.astype(str))
    points = cells_by_genes(values, request, cells, symbols, ids)
    # Antibodies and guides have depths of their own.
    if 2 in features and request.columns is None and (features[2] == _GENES).any():
        points = take_features(points, np.flatnonzero(features[2] == _GENES))
    return Opened(points)


def _read_hdf5(location: Location, request: Request) -> Opened:
    request.refuse("variable", because="holds one matrix")
    with open_hdf5(location) as file:
        groups = [name for name in file if f"{name}/indptr" in file and f"{name}/barcodes" in file]
        if len(groups) != 1:
            found = f"one for each of the genomes {listed(groups)}" if groups else f"only: {listed(file)}"
            raise InputError(f"One of Cell Ranger's matrices is needed, and {request.name} has {found}.")
        group = file[groups[0]]
        keys = (
            ("features/id", "features/name", "features/feature_type")
            if "features" in group
            else ("genes", "gene_names")
        )
        features = pd.DataFrame({column: group[key].asstr("utf-8")[:] for column, key in enumerate(keys)})
        # Genes by cells in compressed columns are cells by genes in compressed rows.
        data, indices, indptr = (HdfArray.of(location, group[name]) for name in ("data", "indices", "indptr"))
        values = Compressed(data, indices, indptr, tuple(map(int, group["shape"][:][::-1])), request.name)
        return _opened(values, request, group["barcodes"].asstr("utf-8")[:], features)


def _read_market(location: Location, request: Request) -> Opened:
    request.refuse("variable", because="holds one matrix")
    require_projection(request)
    if request.folder:
        names = [name for name in location.children() if _MATRIX.fullmatch(name)]
        if len({name.removesuffix(".gz") for name in names}) > 1:
            raise InputError(f"There are several matrices in {request.name}: {listed(names)}. Name one, or a list.")
        location = location / names[0]
    cells, features = _beside(location, request, "barcodes"), _beside(location, request, "features", "genes")
    if cells is not None and features is not None:
        return _opened(_read_entries(location, request, transpose=True), request, cells[0], features)
    if counts_step(request) or cells is not None or features is not None:
        raise InputError(
            f"Without both barcodes.tsv and features.tsv beside it, nothing says whether the rows of {location} are "
            "cells or genes. Add them, or read it with scipy.io.mmread and pass it with the cells in rows."
        )
    return Opened(cells_by_genes(_read_entries(location, request, transpose=False), request))


def _beside(matrix: Location, request: Request, *stems: str) -> pd.DataFrame | None:
    if not (match := _MATRIX.fullmatch(matrix.name)):
        return None
    for name in (f"{match[1]}{stem}.tsv{ending}" for stem in stems for ending in (".gz", "")):
        location = Location(name.join(matrix.url.rsplit(matrix.name, 1)), matrix.options)
        if location.exists():
            text = "".join(text_blocks(location, replace(request, name=str(location))))
            with _parsing(location):
                return pd.read_csv(io.StringIO(text), sep="\t", header=None, dtype=str, na_filter=False)
    return None


@contextmanager
def _parsing(location: Location) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, OverflowError) as error:
        raise InputError(f"Cannot read {location}: {error}") from error


def _read_entries(location: Location, request: Request, transpose: bool) -> Compressed:
    """SciPy reads only whole files, at 16 bytes an entry, so here it reads only the head."""
    blocks = text_blocks(location, request)
    first = next(blocks, "")
    head = found[0] if (found := _HEAD.match(first)) else first
    with _parsing(location):
        *shape, count, layout, field, symmetry = scipy.io.mminfo(io.StringIO(head))
        if (layout, symmetry) != ("coordinate", "general") or field == "complex":
            matrix = scipy.io.mmread(io.StringIO(first + "".join(blocks)))
            return Compressed.of(matrix.T if transpose else matrix, str(location))
        texts = (text for text in itertools.chain([first[len(head) :]], blocks) if text.strip())
        batches = (_entries(text, field, transpose) for text in texts)
        matrix = from_entries(batches, (shape[transpose], shape[not transpose]), str(location))
    if matrix.indptr[-1] != count:
        raise InputError(f"{location} declares {count:,} entries, and has {matrix.indptr[-1]:,}. Is it cut short?")
    return matrix


def _entries(text: str, field: str, transpose: bool) -> Entries:
    kinds = [("row", np.int64), ("column", np.int64), *([] if field == "pattern" else [("value", np.float64)])]
    table = np.loadtxt(io.StringIO(text), kinds, "%", ndmin=1)
    values = np.ones(len(table)) if field == "pattern" else table["value"]
    rows, columns = (table[name] - 1 for name in ("row", "column")[:: -1 if transpose else 1])
    return rows, columns, values.astype(np.float64 if field == "real" else np.float32)


def _is_market(source: Any, request: Request) -> bool:
    if request.folder:
        return (source.is_local or bool(counts_step(request))) and any(map(_MATRIX.fullmatch, source.children()))
    named = request.is_file and source.name.lower().endswith((".mtx", ".mtx.gz"))
    return (named or request.starts_with(b"%%MatrixMarket")) and is_projected(request)


def _is_hdf5(source: Any, request: Request) -> bool:
    return request.suffix in (".h5", ".hdf5") and request.starts_with(_HDF5) and bool(counts_step(request))


MARKET = Format("Matrix Market", _is_market, _read_market, (ENCODING,))
HDF5 = Format("10x HDF5", _is_hdf5, _read_hdf5)
