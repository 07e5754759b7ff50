"""Several nodes on one host: a network with nothing but loopback, and a real SLURM in it."""

import ctypes
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import forking
import psutil
import pytest
from pytorch_lightning import Callback
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from toy import note

from samestep.system import signals
from samestep.system.devices.ranks import Ranks

HOLD = "+callbacks.hold._target_=clusters.Hold"


class Hold(Callback):
    """On a job's first start, the last rank waits after step 3 until a stop signal comes."""

    def on_train_start(self, trainer, module):
        if trainer.is_global_zero:
            note("starts", f"step {trainer.global_step} on {trainer.world_size}")

    def on_train_batch_end(self, trainer, *_):
        last = trainer.global_rank == trainer.world_size - 1
        if last and trainer.global_step == 3 and "SLURM_RESTART_COUNT" not in os.environ:
            note("holding", os.getpid())
            until(signals.requested)


class Sizes(Hold):
    """TOY_HOLD_AT=3:7 makes a job of 3 ranks wait after step 7, until a signal comes or a rank is gone."""

    def on_fit_start(self, trainer, module):
        note("ranks", f"{trainer.global_rank} {os.environ.get('TEST_COMMAND')}")

    def on_train_batch_end(self, trainer, *_):
        if f"{trainer.world_size}:{trainer.global_step}" in os.environ.get("TOY_HOLD_AT", "").split(","):
            if trainer.is_global_zero:
                note("holding", trainer.global_step)
            until(lambda: any(Ranks.world().all_gather(signals.requested())))


# With 127.0.0.1 alone, glibc takes a host to have no IPv4, and SLURM can resolve no address.
_LOOPBACK = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo up && exec cat"


class Network(NamedTuple):
    prefix: list  # runs a program in it
    enter: Callable  # takes this process into it


def _enter(pid, kinds):
    for kind in kinds:
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@contextmanager
def loopback_only(refuse=pytest.skip):
    """Gives a new network namespace.

    torch's store and SLURM's daemons listen on every interface, and here there is no other.
    """
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        refuse(f"needs {', '.join(missing)}: apt-get install util-linux iproute2")
    root = os.geteuid() == 0
    line = ["unshare", "--net", *([] if root else ["--map-root-user"]), "sh", "-c", _LOOPBACK]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(line, text=True, **pipes) as holder:
        if not holder.stdout.readline():
            refuse(f"needs a network namespace: {holder.stderr.read()}")
        as_user = [] if root else ["--user", "--preserve-credentials"]
        try:
            prefix = ["nsenter", f"--target={holder.pid}", "--net", *as_user, "env", "GLOO_SOCKET_IFNAME=lo"]
            yield Network(prefix, partial(_enter, holder.pid, ["net"] if root else ["user", "net"]))
        finally:
            ours = os.readlink(f"/proc/{holder.pid}/ns/net")
            for process in psutil.process_iter():
                with suppress(OSError, psutil.Error):
                    if os.readlink(f"/proc/{process.pid}/ns/net") == ours:
                        process.kill()


def fork_workers():
    """For `before`: a torchrun agent forks its workers, where it would start an interpreter for each."""

    def start(handler, line, env):
        work = partial(forking.as_python, line[line.index("-u") + 1 :])
        return forking.Forked(work, env, os.environ["TEST_COMMAND"], method="fork")

    SubprocessHandler._popen = start


def until(condition, explain=str, timeout=600):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out:\n{explain()}"
        time.sleep(0.05)


_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MinJobAge=3600
JobRequeue=0
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=4
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=4
PartitionName=sudden Nodes=ALL Default=YES
PartitionName=graceful Nodes=ALL GraceTime=300
PartitionName=urgent Nodes=ALL PriorityTier=2
"""

# submitit asks sacct what became of a job, and the real one needs a database server.
_SACCT = """#!/bin/sh
echo 'JobID|State|NodeList'
exec squeue --noheader --array --states=all --format='%i|%T|%N'
"""


class Slurm:
    """Two nodes. A job in the partition `urgent` pre-empts those in `sudden` and `graceful`."""

    def __init__(self, prefix):
        self.prefix = prefix

    def __call__(self, *line, **options):
        return subprocess.check_output([*self.prefix, *map(str, line)], text=True, **options).strip()

    def field(self, job, name):
        return self("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}")

    def queued(self):
        return self("squeue", "--noheader", "--array", "--format=%i").split()

    def preempt(self):
        self("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")

    def clear(self):
        self("scancel", "--user=root")
        until(lambda: not self.queued())


@contextmanager
def slurm():
    if missing := [tool for tool in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(tool)]:
        pytest.fail(f"{', '.join(missing)} not found. As root: apt-get install slurm-wlm munge", False)
    if os.geteuid() != 0:
        pytest.fail("slurmd starts jobs only as root. Run `make test-slurm` as root.", False)
    with ExitStack() as held:
        # Not pytest's folder: munged wants its socket where everyone can reach it.
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        prefix = held.enter_context(loopback_only(pytest.fail)).prefix
        prefix += [f"SLURM_CONF={folder}/slurm.conf", f"PATH={folder}{os.pathsep}{os.environ['PATH']}"]
        (folder / "slurm.conf").write_text(
            _CONF.format(folder=folder, host=socket.gethostname().split(".")[0])
        )
        (folder / "sacct").write_text(_SACCT)
        (folder / "sacct").chmod(0o755)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        log = held.enter_context((folder / "log").open("w"))

        def start(*line):
            daemon = held.enter_context(subprocess.Popen([*prefix, *line], stdout=log, stderr=log))
            held.callback(daemon.terminate)

        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists, (folder / "log").read_text, 60)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        cluster = Slurm(prefix)

        def idle():
            states = subprocess.run([*prefix, "sinfo", "--noheader", "--format=%T"], capture_output=True)
            return states.stdout.split() == [b"idle"]

        until(idle, (folder / "log").read_text, 60)
        yield cluster
