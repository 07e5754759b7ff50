"""What the server of `forking.py` imports, so that no command of a test has to."""

import gc
import pkgutil
import signal
from contextlib import suppress
from importlib import import_module

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
gc.disable()

import harness  # noqa: E402

import samestep  # noqa: E402

LIBRARIES = """
    torch._dynamo torch.distributed.fsdp torch.distributed.run lightning.pytorch wandb matplotlib.backends.backend_agg
    toy.readers toy.stateful toy.large toy.mishaps toy.scripts toy.streams timm
    transformers.models.bert.modeling_bert transformers.models.llama.modeling_llama
"""
for name in [
    *LIBRARIES.split(),
    *(each.name for each in pkgutil.walk_packages(samestep.__path__, "samestep.")),
]:
    if not name.endswith(("__main__", "flower_apps")):
        with suppress(ImportError):  # it belongs to an extra
            import_module(name)

# What every run would work out again.
harness.job("dataset=toy")
samestep.runs.code.source_digests(
    {"toy", "samestep.federated", "samestep.tasks.retrieval", "samestep.tasks.traffic"}
)
samestep.runs.provenance.packages()
samestep.runs.provenance._git()

gc.freeze()  # or a collection in each fork would copy all their pages
gc.enable()
