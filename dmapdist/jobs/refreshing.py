"""Keep a folder of dated results up to date with a growing input."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from dmapdist.errors import SettingsError
from dmapdist.fit.like.reference import Reference
from dmapdist.jobs.definition import Job
from dmapdist.jobs.running import run_job, spectrum
from dmapdist.progress import log
from dmapdist.results.cleaning import remove_workspace
from dmapdist.results.ownership import foreign_files
from dmapdist.results.publish import unpublish
from dmapdist.results.schema import VARIABLES
from dmapdist.results.stored import DATED_FORMAT, date_of, dated_results, is_result, open_result
from dmapdist.storage.locations import Location
from dmapdist.storage.roots import ROOT
from dmapdist.storage.workspace import COMMIT, SUFFIX, open_workspace, workspace_of


def refresh_job(job: Job) -> dict[str, Any]:
    """Add a dated result, fitted like the latest, unless that has the same input and settings.

    The summary's ``status`` is ``"done"`` or ``"unchanged"``. After a refit, ``rate_change`` has each rate less
    the previous one, and ``drift`` the largest such change as a share of the largest previous rate.
    """
    folder = Location.of(job.output, job.resources.get("storage_options"))
    work = workspace_of(folder / "refresh")
    if {ROOT, ".zgroup"} & set(folder.children()) or (folder.exists() and not folder.is_folder()):
        raise SettingsError(f"{folder} is a single store or file. A refresh needs a folder for its dated results.")
    with open_workspace(work, resumable=False):
        target, earlier = _next_result(folder), dated_results(folder)
        job = replace(job, output=target.url, overwrite=False)
        if earlier:
            previous = open_result(earlier[-1].url, storage_options=folder.options)
            like = Reference(previous, stands_if_unchanged=True)
            summary = run_job(replace(job, settings=job.settings | {"like": like}))
            if summary["output"] == str(earlier[-1]):
                summary["status"] = "unchanged"
            else:
                summary |= {"previous": str(earlier[-1]), **_drift(spectrum(previous, "rate"), summary["rate"])}
        else:
            summary = run_job(job)
        pruned = _prune(folder, job.keep) if job.keep else []
    return summary | {"pruned": [str(result) for result in pruned]}


def _next_result(folder: Location) -> Location:
    """The one that an earlier refresh left unfinished, so that it resumes, or else one dated now."""
    names = [name.removesuffix(SUFFIX) for name in folder.children() if name.endswith(SUFFIX)]
    unfinished = [folder / name for name in names if date_of(name)]
    for result in unfinished:
        if (workspace_of(result) / COMMIT).exists() or is_result(result):
            remove_workspace(workspace_of(result))
    latest = max((result.name for result in dated_results(folder)), default="")
    if unfinished and unfinished[-1].name > latest:
        return unfinished[-1]
    # After the latest even within one second, or if the clock has been set back.
    now = datetime.now(UTC)
    date = max(now, previous + timedelta(seconds=1)) if (previous := date_of(latest)) else now
    return folder / date.strftime(DATED_FORMAT)


def _prune(folder: Location, keep: int) -> list[Location]:
    """Also finishes a removal that was cut short, which leaves a dated folder without a root."""
    oldest_kept = dated_results(folder)[-keep:][0].name
    older = [folder / name for name in folder.children() if date_of(name) and name < oldest_kept]
    pruned = []
    for result in older:
        names = result.children()
        if not (is_result(result) or (ROOT not in names and VARIABLES.keys() & names)):
            continue
        if result.resolved() != folder.resolved() / result.name or foreign_files(
            result, None if ROOT in names else names
        ):
            log.warning("refresh: %s stays, since it is a link or holds files that dmapdist did not write", result)
            continue
        unpublish(result)
        pruned.append(result)
    return pruned


def _drift(before: list[float], after: list[float]) -> dict[str, Any]:
    changes = [new - old for old, new in zip(before, after, strict=False)]
    drift = max(map(abs, changes)) / (max(before[: len(changes)]) or 1.0)
    log.info("refresh: the rates moved by up to %.2g%% of the largest", 100 * drift)
    return {"rate_change": changes, "drift": drift}
