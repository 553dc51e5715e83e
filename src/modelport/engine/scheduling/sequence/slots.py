"""The direct strategy's batches: each sequence keeps its own row. It has no clock."""

from modelport.engine.scheduling.job import Job


class SlotBatcher:
    """The steps that are ready to run on one instance."""

    def __init__(self, least_ready: int, delay_ns: int) -> None:
        self._least_ready = least_ready
        self._delay_ns = delay_ns
        self.jobs: dict[Job, int] = {}  # each with its row

    def take(self, now: int, draining: bool) -> list[Job | None] | int:
        """The rows up to the last that has a step, or the time at which to ask again.

        Only steps of the oldest one's kind run. The other rows are None.
        """
        oldest = min(self.jobs, key=lambda job: job.arrived)
        due = oldest.arrived + self._delay_ns
        if len(self.jobs) < self._least_ready and now < due and not draining:
            return due
        rows = {row: job for job, row in self.jobs.items() if job.batch_key == oldest.batch_key}
        for job in rows.values():
            del self.jobs[job]
        return [rows.get(row) for row in range(max(rows) + 1)]

    def remove(self, job: Job) -> None:
        del self.jobs[job]
