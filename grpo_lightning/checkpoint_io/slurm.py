"""Requeues a SLURM job, and lets the restarted job find the checkpoint."""

import logging
import os
import subprocess
from pathlib import Path
from typing import Any

from grpo_lightning._compat.lightning import slurm_resume_path

log = logging.getLogger(__name__)


def link_for_resume(trainer: Any, checkpoint: str) -> None:
    link = Path(slurm_resume_path(trainer))
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(os.path.relpath(checkpoint, link.parent.resolve()))


def remove_links(trainer: Any) -> None:
    for path in Path(trainer.default_root_dir).glob("hpc_ckpt_*.ckpt"):
        if path.is_symlink():
            path.unlink()


def requeue(checkpoint: str) -> bool:
    """Ask SLURM to run this job again, and return whether it agreed."""
    array = [os.environ.get(name, "") for name in ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")]
    job = "_".join(array) if all(array) else os.environ["SLURM_JOB_ID"]
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning(
            "Job %s could not be requeued (%s). The run is saved in %s. If the job ends, submit it again to continue.",
            job,
            error,
            checkpoint,
        )
        return False
    return True
