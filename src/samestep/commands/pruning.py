"""Ends a trial of a search that validates worse than the earlier ones, as one of Optuna's pruners decides.

Hydra's sweeper does not pass its study on to a job. So a job makes one of its own, from the records of the trials that
had ended before it was drawn. They are the same at every start, and so a stopped search prunes the same trials.
"""

import logging
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from samestep.config.instantiate import blaming_config, instantiate
from samestep.config.job import Job
from samestep.reporting.progress import total_steps
from samestep.reporting.summary import records_of
from samestep.system.devices.ranks import Ranks

log = logging.getLogger(__name__)


class Pruning(Callback):
    only_observes = True

    def __init__(self, job: Job) -> None:
        self.job, self.scores, self.pruned = job, list[float](), False
        self._trial: Any = None
        with blaming_config("best.pruner", node := job.cfg["best"]["pruner"]):
            self._pruner = instantiate("best.pruner", node)

    def state_dict(self) -> dict[str, Any]:
        """It goes into result.json too."""
        return {"validations": list(self.scores), "pruned": self.pruned}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scores, self.pruned = list(state_dict["validations"]), state_dict["pruned"]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        score = trainer.callback_metrics.get(self.job.settings.best.monitor)
        if trainer.sanity_checking or score is None or self.pruned:
            return
        self.scores.append(float(score))
        if trainer.global_step != total_steps(trainer) and Ranks.world().on_rank_zero(self._should_prune):
            log.info(f"This trial is pruned after {len(self.scores)} validations.")
            self.pruned = trainer.should_stop = True

    def _should_prune(self) -> bool:
        if self._trial:
            return _reported(self._trial, self.scores, len(self.scores) - 1)
        self._trial = self._study().ask()
        return _reported(self._trial, self.scores)

    def _study(self) -> Any:
        import optuna

        job = self.job
        assert job.sweep_folder and job.earlier_trials is not None
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        # Hyperband deals the trials to its brackets by the study's name.
        study = optuna.create_study(
            study_name="search", direction=f"{job.settings.best.mode}imize", pruner=self._pruner
        )
        for number, record in sorted(records_of(job.sweep_folder).items()):
            if number < job.earlier_trials and record.get("validations") and record.get("best"):
                _reported(trial := study.ask(), record["validations"])
                if record["pruned"]:
                    study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                else:
                    study.tell(trial, record["best"]["score"])
        return study


def _reported(trial: Any, scores: list[float], first: int = 0) -> bool:
    """Whether the pruner would end the trial at its last score. Some pruners take notes whenever they are asked."""
    verdicts = []
    for number in range(first, len(scores)):
        trial.report(scores[number], number)
        verdicts.append(bool(trial.should_prune()))
    return verdicts[-1]
