"""`hydra/launcher=local`. Hydra takes a launcher only from this package, which it imports at every start."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from hydra.plugins.launcher import Launcher
from omegaconf import OmegaConf


class LocalLauncher(Launcher):
    def __init__(self, max_jobs: int | None = None) -> None:
        self.max_jobs = max_jobs

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from samestep.commands.launch.side_by_side import SideBySide
        from samestep.commands.warm_up import warm_up

        prepare = partial(warm_up, cast(dict[str, Any], OmegaConf.to_container(config)))
        self.jobs = SideBySide(hydra_context, task_function, config, self.max_jobs, prepare)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[Any]:
        return self.jobs.run(job_overrides, initial_job_idx)
