"""One run, of a fit or of an analysis: its workers, its scratch space, and starting again after a loss."""

import hashlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import distributed

from dmapdist.progress import repeats_as_one
from dmapdist.resources import Resources
from dmapdist.runtime.access import require_shared
from dmapdist.runtime.connecting import open_runner
from dmapdist.runtime.runner import Result, Runner
from dmapdist.storage.locations import Location
from dmapdist.storage.scratch import Scratch
from dmapdist.storage.workspace import SUFFIX, Workspace, open_workspace


@dataclass(frozen=True)
class Run:
    runner: Runner
    scratch: Scratch
    """For files that outlive an attempt."""

    def execute(self, action: Callable[[Scratch], Result]) -> Result:
        """Run ``action``, and again whenever the workers change.

        Each attempt has scratch space of its own: it may partition differently, and must not meet the files of an
        earlier one's late tasks.
        """
        abandoned: list[Scratch] = []

        def attempt() -> Result:
            while abandoned:
                abandoned.pop().location.remove()
            abandoned.append(self.scratch.subfolder(f"attempt-{uuid.uuid4().hex[:8]}"))
            return action(abandoned[0])

        with repeats_as_one():
            return self.runner.survive(attempt)


@contextmanager
def open_run(
    client: distributed.Client | None, resources: Resources, workspace: Workspace | None, scratch_bytes: float
) -> Iterator[Run]:
    """``workspace`` is the output's, if there is one."""
    with open_runner(client, resources) as runner, open_scratch(runner, resources, workspace, scratch_bytes) as scratch:
        yield Run(runner, scratch)


@contextmanager
def open_scratch(runner: Runner, resources: Resources, workspace: Workspace | None, size: float) -> Iterator[Scratch]:
    """Room for about ``size`` bytes that every worker reaches, as it does the output's ``workspace``."""
    if workspace:
        require_shared(runner, workspace.run, "output's", "Write to a shared disk or an object store.")
    name = f"dmapdist-{uuid.uuid4().hex[:12]}"
    with ExitStack() as cleanup:
        if resources.scratch is None and runner.in_process and size < runner.memory / 50:
            folder = Location(f"memory://{name}")
            cleanup.callback(folder.remove)
        elif resources.scratch is None and workspace:
            folder = workspace.run
        else:
            if workspace:  # the next try then finds and removes what this one leaves
                name = f"dmapdist-{hashlib.sha256(str(workspace.folder).encode()).hexdigest()[:12]}"
            parent = Location.of(resources.scratch or tempfile.gettempdir(), resources.storage_options)
            folder = cleanup.enter_context(open_workspace(parent / (name + SUFFIX), resumable=False)).run
            if resources.scratch is None:
                os.chmod(folder.path, 0o700)
            require_shared(runner, folder, "scratch", "Name one that they share, with scratch= (--scratch).")
        try:
            yield Scratch(folder)
        except BaseException:
            runner.settle()  # or tasks still running would write after the clean-up
            raise
