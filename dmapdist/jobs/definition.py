"""A job, and the TOML file that describes one."""

import difflib
import inspect
import os
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from dmapdist.checks import check, check_whole
from dmapdist.errors import SettingsError
from dmapdist.fit.diffusion_map import diffusion_map
from dmapdist.fit.settings import Settings
from dmapdist.inputs.arguments import all_options
from dmapdist.jobs.cluster import TLS_FILES, ClusterOptions
from dmapdist.kernels import Kernel, as_kernel
from dmapdist.periods import period
from dmapdist.resources import Resources


def _arguments(function: Callable[..., Any], *without: str) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name not in without]


def _tables() -> dict[str, list[str]]:
    return {
        "points": [*all_options(), "storage_options"],
        "settings": _arguments(diffusion_map, "points", "output", "overwrite", "client", "resources"),
        "resources": _arguments(Resources),
        "cluster": _arguments(ClusterOptions),
    }


def _paths() -> dict[str, Iterable[str]]:
    points = [name for name, option in all_options().items() if option.path]
    return {"points": points, "settings": ["like"], "resources": ["scratch"], "cluster": TLS_FILES}


@dataclass(frozen=True)
class Job:
    """The tables hold arguments of ``open_points``, ``diffusion_map`` and ``Resources``, and say where to run.

    Mistakes that show without the data are reported when a job is made.
    """

    input: str | list[str] = field(repr=False)
    output: str = field(repr=False)
    overwrite: bool = False
    keep: int | None = None
    """How many dated results a refresh leaves. By default all."""
    points: dict[str, Any] = field(default_factory=dict, repr=False)
    settings: dict[str, Any] = field(default_factory=dict)
    resources: dict[str, Any] = field(default_factory=dict, repr=False)
    cluster: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        inputs = self.input if isinstance(self.input, list) and self.input else [self.input]
        for name, address in [*(("input", address) for address in inputs), ("output", self.output)]:
            check(name, address, bool(address) and isinstance(address, str | os.PathLike), "a path or URL")
        check("overwrite", self.overwrite, isinstance(self.overwrite, bool), "true or false")
        if self.keep is not None:
            check_whole("keep", self.keep, 1)
        for name, known in _tables().items():
            if not isinstance(getattr(self, name), dict):
                raise SettingsError(f"{name} must be a table, [{name}].")
            _check_keys(getattr(self, name), known, f"in [{name}]")
        Settings(**{name: self.settings[name] for name in _arguments(Settings) if name in self.settings})
        Resources(**self.resources)
        ClusterOptions(**self.cluster)


def read_job(path: str | os.PathLike[str]) -> Job:
    """Relative paths in the file start from its folder, because cron's working folder is seldom the one meant."""
    try:
        content = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        _check_keys(content, [entry.name for entry in fields(Job)], "at the top")
        if missing := [name for name in ("input", "output") if name not in content]:
            raise SettingsError(f"{missing[0]} is missing. It must come before the first [table].")
        tables = {name: table for name, table in content.items() if isinstance(table, dict)}
        for table, names in [
            (content, ["input", "output"]),
            *((tables.get(name, {}), names) for name, names in _paths().items()),
        ]:
            table.update({name: _from_folder(table[name], Path(path).parent) for name in names if name in table})
        if "period" in (settings := tables.get("settings", {})):
            settings["period"] = _periods(settings["period"])
        if isinstance(settings.get("kernel"), dict):
            settings["kernel"] = _kernel(**settings["kernel"])
        return Job(**content)
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
    except OSError as error:
        raise SettingsError(f"Cannot read the job file {path}: {error.strerror}.") from error
    except (tomllib.TOMLDecodeError, SettingsError) as error:
        raise SettingsError(f"{path}: {error}") from error


def _check_keys(table: Iterable[str], known: list[str], where: str) -> None:
    for key in table:
        if key in known:
            continue
        homes = [f"in [{name}]" for name, keys in _tables().items() if key in keys]
        homes += ["at the top, before the first [table]" for entry in fields(Job) if entry.name == key]
        close = difflib.get_close_matches(key.lower(), known, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The keys are: {', '.join(known)}."
        raise SettingsError(f"Unknown key {key!r} {where}. {f'It belongs {homes[0]}.' if homes else hint}")


def _from_folder(address: Any, folder: Path) -> Any:
    if isinstance(address, list):
        return [_from_folder(item, folder) for item in address]
    if not isinstance(address, str) or not address or "://" in address:
        return address
    return os.path.abspath(folder / os.path.expanduser(address))


def _kernel(name: str = "auto", **settings: Any) -> Kernel:
    """``[settings.kernel]`` has a kernel's name and the arguments of its class."""
    kind = type(as_kernel(name))
    _check_keys(settings, ["name", *_arguments(kind)], "in [settings.kernel]")
    return kind(**settings)


def _periods(value: Any) -> Any:
    """TOML has neither π nor None, so periods may be spelt as on the command line."""
    if isinstance(value, list):
        return [_periods(item) for item in value]
    try:
        return period(value) if isinstance(value, str) else value
    except ValueError as error:
        raise SettingsError(
            f"A period is a number, a multiple of pi such as '2pi', or 'none', not {value!r}."
        ) from error
