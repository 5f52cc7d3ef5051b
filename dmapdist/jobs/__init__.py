"""Jobs that run unattended: read one from a TOML file, then run or refresh it.

Both return the summary that ``--json`` prints. ``describe`` gives that of a failure, and a job is worth
retrying if its ``exit_code`` is ``WORTH_RETRYING``.
"""

from dmapdist.errors import TransientError, describe, exit_code
from dmapdist.jobs.definition import Job, read_job
from dmapdist.jobs.planning import plan_job
from dmapdist.jobs.refreshing import refresh_job
from dmapdist.jobs.running import run_job

WORTH_RETRYING = TransientError.exit_code

__all__ = ["WORTH_RETRYING", "Job", "describe", "exit_code", "plan_job", "read_job", "refresh_job", "run_job"]
