"""The Slurm jobs of one launch. Hydra's launcher forgets them all at the first that fails, and at Ctrl-C."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SUBMITTED = "_submitted.pkl"


def _submitted(folder: str) -> set[str]:
    return {path.name.removesuffix(SUBMITTED) for path in Path(folder.partition("%")[0]).rglob(f"*{SUBMITTED}")}


@contextmanager
def leaving_none_running(folder: str) -> Iterator[None]:
    """After a failure, wait for the other jobs; after Ctrl-C, cancel them. `folder` is submitit's, with its %j."""
    from submitit import SlurmJob

    earlier = _submitted(folder)

    def jobs() -> list[SlurmJob]:
        return [SlurmJob(folder, name) for name in _submitted(folder) - earlier]

    try:
        try:
            yield
        except Exception:
            for job in jobs():
                job.wait()
            raise
    except KeyboardInterrupt:
        for job in jobs():
            job.cancel(check=False)
        raise
