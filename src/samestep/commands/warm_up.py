"""What each job of a sweep, or each trial of a verification, would do for itself. The command does it once."""

import gc
from functools import cache
from importlib import import_module

from samestep.commands.launch.local import import_libraries
from samestep.runs.code import note_the_imported_core, used_packages
from samestep.system.nodes import Config, targets

# Slow to import, and safe to fork after. Others may start CUDA, or read variables that the user's code sets first.
_SHARED = {"pandas", "pyarrow", "h5py"}


def warm_up(cfg: Config) -> None:
    """Call it before a fork. It imports no task and none of the user's code, so each job reads those afresh."""
    import_libraries()
    from samestep.reporting.tracking import imported_wandb
    from samestep.runs import provenance

    libraries = _SHARED & used_packages(targets(cfg))
    for module in ("samestep.commands.train", "samestep.commands.launch.rank", *sorted(libraries)):
        import_module(module)
    note_the_imported_core()
    provenance.packages()
    if not cfg.get("verify"):  # whose trials have no tracker and no report
        _load_fonts()
        if (cfg.get("logger") or {}).get("wandb"):
            imported_wandb()
    gc.freeze()  # or each fork's collector would walk these objects, and copy their pages


@cache
def _load_fonts() -> None:
    from matplotlib.figure import Figure

    from samestep.runs.report import png

    (figure := Figure(figsize=(1, 1))).add_subplot()
    png(figure)
