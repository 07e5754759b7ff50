"""The sweeper of `variants=FILE`. Hydra takes a sweeper only from this package, which it imports at every start."""

from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper


class VariantSweeper(BasicSweeper):
    def __init__(self, file: str, params: dict[str, str] | None = None, varied: object = None) -> None:
        """`varied` is for the jobs, which get it filled in."""
        super().__init__(max_batch_size=None, params=params)
        self.file = file

    def split_arguments(self, overrides: Any, max_batch_size: int | None) -> Any:  # type: ignore[override]
        from samestep.commands.variants import crossed

        (jobs,) = super().split_arguments(overrides, max_batch_size)
        return [crossed(str(self.file), overrides, jobs)]
