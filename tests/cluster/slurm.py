"""A real Slurm of one node, and two test hosts, on a private network that reaches nothing else."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
PACKAGES = "slurmctld slurmd slurm-client munge iproute2"
HOSTS = ("10.0.0.1", "10.0.0.2")


def shell(*command, **options):
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


def wait_for(condition, what, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.5)


def enter_private_network():
    """Start this program again in network and host name spaces of its own, unless it is there already."""
    if os.environ.pop("TRACKHUB_TEST_CLUSTER", None) is None:
        if os.geteuid() or not all(map(shutil.which, PROGRAMS)):
            sys.exit(f"This needs root, and: apt-get install --no-install-recommends {PACKAGES}")
        os.execvpe("unshare", ["unshare", "--net", "--uts", *sys.orig_argv], os.environ | {"TRACKHUB_TEST_CLUSTER": ""})
    shell("ip", "link", "set", "lo", "up")
    shell("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # With 127.0.0.1 alone, Slurm resolves no name.
    shell("hostname", "localhost")


@contextmanager
def running(*command, **options):
    with subprocess.Popen([*map(str, command)], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def slurm(folder):
    """Run the daemons with all their files in `folder`, and point this process's commands at them."""
    folder.mkdir()
    key, socket = folder / "munge.key", folder / "munge.socket"
    key.touch(0o600)
    key.write_bytes(os.urandom(256))
    settings = {
        "ClusterName": "trackhub",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={socket}",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder / "spool",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SlurmdParameters": "config_overrides",
        "MpiDefault": "none",
        "NodeName": "node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4",
        "PartitionName": "all Nodes=node Default=YES",
    }
    (folder / "slurm.conf").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    with (folder / "daemons.log").open("w") as log, ExitStack() as daemons:
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        daemons.enter_context(running("munged", "--foreground", "--force", f"--socket={socket}", *files, stderr=log))
        wait_for(socket.exists, "munge", 30)
        daemons.enter_context(running("slurmctld", "-D", "-c", stdout=log, stderr=log))
        daemons.enter_context(running("slurmd", "-D", "-N", "node", stdout=log, stderr=log))
        wait_for(lambda: shell("sinfo", "--noheader", "--format=%T") == "idle", "the node", 60)
        try:
            yield
        finally:
            shell("scancel", "--partition=all")
            wait_for(lambda: not shell("squeue", "--noheader"), "the jobs to end", 90)


@contextmanager
def two_hosts():
    """Yield, for each of two hosts that a virtual cable joins, the start of a command that runs there."""
    with ExitStack() as stack:
        holders = []
        for _ in HOSTS:
            command = ["unshare", "--net", "--uts", "sh", "-c", "echo; exec sleep infinity"]
            holders.append(stack.enter_context(running(*command, stdout=subprocess.PIPE)))
            holders[-1].stdout.readline()
        ends = [["name", "cable", "netns", holder.pid] for holder in holders]
        shell("ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1])
        prefixes = [["nsenter", f"--target={holder.pid}", "--net", "--uts"] for holder in holders]
        for prefix, address in zip(prefixes, HOSTS, strict=True):
            shell(*prefix, "hostname", address)
            shell(*prefix, "ip", "address", "add", f"{address}/24", "dev", "cable")
            for device in ("lo", "cable"):
                shell(*prefix, "ip", "link", "set", device, "up")
        yield prefixes
