"""What each job of a sweep, or each trial of a verification, would do for itself. The command does it once."""

import gc
from functools import cache
from importlib import import_module

from samestep.commands.launch.local import import_libraries


@cache
def warm_up(tracks_with_wandb: bool = False, reports: bool = False) -> None:
    """Call it before the first fork."""
    import_libraries()
    from matplotlib.figure import Figure

    from samestep.reporting.tracking import imported_wandb
    from samestep.runs import provenance, report
    from samestep.runs.code import source_digests
    from samestep.state.code import checksum_of_the_core

    for module in ("commands.train", "commands.launch.rank"):
        import_module(f"samestep.{module}")
    # The jobs have the core as it is now, even if its files are edited while the sweep runs.
    source_digests(set())
    checksum_of_the_core()
    provenance.packages()
    if tracks_with_wandb:
        imported_wandb()
    if reports:  # the first picture loads the fonts
        (figure := Figure(figsize=(1, 1))).add_subplot()
        report.png(figure)
    gc.freeze()  # or each fork's collector would walk these objects, and copy their pages
