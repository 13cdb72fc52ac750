"""Test hosts. Each has its own network namespace, host name, temp folder and shared memory, and no way out."""

import contextlib
import html
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
from support import NO_GPU, Kernel, unshared

BIN = Path(sys.executable).parent
TEMP = "/mnt"
ENVIRONMENT = NO_GPU | {"TMPDIR": TEMP, "RAY_USAGE_STATS_ENABLED": "0", "PATH": f"{BIN}:{os.environ['PATH']}"}
ENVIRONMENT |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
_PRIVATE = f"mount -t tmpfs none {TEMP} && mount -t tmpfs none /dev/shm && ip link set lo up"
_HOLD = ["sh", "-c", "echo && exec cat"]


class Host:
    def __init__(self, name, address, holder, as_root):
        self.name, self.address = name, address
        self._holder = subprocess.Popen([*holder, *_HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline()
        self.pid, self.temp = self._holder.pid, Path(f"/proc/{self._holder.pid}/root{TEMP}")
        self.prefix = [
            "nsenter",
            f"--target={self.pid}",
            *["--user", "--preserve-credentials"] * (not as_root),
            "--net",
            "--mount",
            "--uts",
        ]
        self._started = []

    def sh(self, command):
        subprocess.run([*self.prefix, "sh", "-ec", command], check=True)

    def start(self, command, **environment):
        """Its output is in `.log`."""
        log = self.temp / f"log-{len(self._started)}"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*self.prefix, *shlex.split(command)],
                env=os.environ | ENVIRONMENT | environment,
                stdout=file,
                stderr=file,
            )
        process.log = log
        self._started.append(process)
        return process

    def kernel(self, folder, **environment):
        kernel = Kernel(folder, [*self.prefix, "env", f"--chdir={folder}"], **ENVIRONMENT | environment)
        kernel.run("%load_ext nbdist")
        return kernel

    def processes(self):
        """All in this host's namespace, which the tests have started, directly or not."""
        own, found = os.readlink(f"/proc/{self.pid}/ns/net"), []
        for pid in set(psutil.pids()) - {self.pid}:
            with contextlib.suppress(OSError):
                found += [pid] * (os.readlink(f"/proc/{pid}/ns/net") == own)
        return found

    def files(self):
        return [path for folder in (self.temp, self.temp.parent / "dev/shm") for path in folder.glob("nbdist-*")]

    def close(self):
        for pid in self.processes():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        for process in self._started:
            process.wait()
        self._holder.communicate()


@contextlib.contextmanager
def network(*names, as_root=False):
    """The first host has the switch. Another's cable is `eth0`. Daemons that change their user need the real root."""

    def setup(name, address):
        known = "".join(f"10.9.0.{number} {one}\\n" for number, one in enumerate(names, 1))
        files = f"printf '127.0.0.1 localhost\\n{known}' > {TEMP}/hosts && mount --bind {TEMP}/hosts /etc/hosts"
        return f"{_PRIVATE} && hostname {name} && {files}"

    hosts = []
    try:
        for number, name in enumerate(names, 1):
            address = f"10.9.0.{number}"
            if hosts:
                inside = [
                    "unshare",
                    "--net",
                    "--mount",
                    "--uts",
                    "sh",
                    "-c",
                    f'{setup(name, address)} && exec "$@"',
                    "sh",
                ]
                hosts.append(host := Host(name, address, [*hosts[0].prefix, *inside], as_root))
                hosts[0].sh(f"ip link add to-{name} type veth peer name eth0 netns {host.pid}")
                hosts[0].sh(f"ip link set to-{name} master eth0 up")
            else:
                hosts.append(
                    host := Host(name, address, unshared("--net --mount --uts", setup(name, address), as_root), as_root)
                )
                host.sh("ip link add eth0 type bridge")
            host.sh(f"ip address add {address}/24 dev eth0; ip link set eth0 up")
        yield hosts
    finally:
        for host in hosts:
            host.close()


def an_hour_behind(folder):
    """The environment of a host whose wall clock is wrong."""
    source, library = Path(__file__).parent / "data/late_clock.c", folder / "late_clock.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    return {"LD_PRELOAD": str(library)}


def invite(kernel, options):
    """Start a world that waits for torchrun, and return its cell and the command that it shows."""
    cell = kernel.start(f"%distributed start --launcher torchrun --join-file 'join file' {options}")
    kernel.wait(lambda: cell.has_sent("-m nbdist") or cell.done)
    assert not cell.done, kernel.finish(cell).error
    sent = "".join(str(message["content"]) for message in cell.messages)
    return cell, html.unescape(re.search("<code>((?:env|torchrun) .*?)</code>", sent)[1])


def join(kernel, hosts, options, environments=()):
    """Return the start's cell, and each host's torchrun."""
    cell, command = invite(kernel, f"--nodes {len(hosts)} {options}")
    agents = [host.start(command, **dict(environments).get(host, {})) for host in hosts]
    assert kernel.finish(cell).error is None, cell.traceback + "".join(agent.log.read_text() for agent in agents)
    return cell, agents


def start_ray(hosts, resources, environments=()):
    """Return the cluster's address."""
    address = f"{hosts[0].address}:6379"
    for host in hosts:
        role = f"--head --include-dashboard=false --temp-dir={TEMP}/ray" if host is hosts[0] else f"--address={address}"
        command = f"ray start {role} --node-ip-address={host.address} --object-store-memory=80000000 {resources}"
        process = host.start(command, **dict(environments).get(host, {}))
        assert process.wait() == 0, process.log.read_text()
    return address
