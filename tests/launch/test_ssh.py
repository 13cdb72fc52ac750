"""A laptop and two machines with a real sshd."""

import signal

import daemons
import psutil
import pytest
from long_runs import LOOP, LongRun, Shell
from support import until

START = "%distributed start --launcher ssh"
SUM = "t = torch.tensor(rank + 1.0); dist.all_reduce(t); t.item()"
# Every test runs under these settings of the user's, which must change nothing.
FOR_A_TERMINAL = """
Host a
ClearAllForwardings yes
Host b behind
RemoteForward 127.0.0.1:22 127.0.0.1:22
LocalForward 127.0.0.1:22 127.0.0.1:22
DynamicForward 127.0.0.1:1080
ExitOnForwardFailure yes
RequestTTY force
RemoteCommand tmux attach
SessionType none
StdinNull yes
ForkAfterAuthentication yes
PermitLocalCommand yes
LocalCommand cat
ControlMaster auto
ControlPersist yes
ControlPath /mnt/master%%-%h
Host *
LogLevel QUIET
"""


@pytest.fixture
def site(tmp_path):
    with daemons.sshd(tmp_path, "laptop", "a", "b") as hosts, hosts[0].kernel(tmp_path) as kernel:
        kernel.hosts = hosts
        with (tmp_path / "ssh_config").open("a") as configuration:
            configuration.write(FOR_A_TERMINAL)
        yield kernel


def is_clean(host):
    return not host.files() and len(host.processes()) == 1  # sshd


def listeners(host):
    listing = host.start("ss -Htln")
    assert listing.wait() == 0
    return {line.split()[3] for line in listing.log.read_text().splitlines()}


def test_a_bad_host_is_named_with_its_fix_and_nothing_is_left(site):
    (site.folder / "other/torch-1.0.dist-info").mkdir(parents=True)
    (site.folder / "other/torch-1.0.dist-info/METADATA").write_text("Name: torch\nVersion: 1.0\n")
    (site.folder / "bare").mkdir()
    (site.folder / "bare/nbdist.py").write_text("")
    for hosts, environment, words in [
        ("a,10.9.0.77", None, ["host 10.9.0.77", "No route to host", "ssh 10.9.0.77 true"]),
        ("a,10.9.0.3", None, ["host 10.9.0.3", "Host key verification failed"]),
        ("b --python /no/python", None, ["host b", "It has no /no/python"]),
        ("a,b", "bare", ["host b", "Install the notebook's nbdist there"]),
        ("a,b", "other", ["host b has torch 1.0"]),
    ]:
        python = environment and daemons.python_that(site.folder, "b", PYTHONPATH=str(site.folder / environment))
        site.run(f"import shlex; python = '--python ' + shlex.quote({python!r}) if {bool(python)} else ''")
        error = site.fail(f"{START} -n 2 --hosts {hosts} {{python}}").traceback
        assert all(part in error for part in words), error
        until(lambda: all(map(is_clean, site.hosts[1:])))

    key = site.folder / "key.pub"
    key.write_text(f"no-port-forwarding {key.read_text()}")
    assert "must allow TCP forwarding" in site.fail(f"{START} -n 1 --hosts a").traceback


@pytest.mark.long
def test_a_jump_host_a_stall_and_a_killed_kernel(site):
    laptop = site.hosts[0]
    assert "4 ranks on cpu" in site.run(f"{START} --hosts a,behind").text
    assert site.ranks("import socket; kept = rank; socket.gethostname()") == ["a", "a", "b", "b"]
    assert {address for address in listeners(laptop) if "127.0.0.1" not in address} <= {"0.0.0.0:22", "[::]:22"}
    assert "127.0.0.1:1080" not in listeners(laptop)
    key = site.value("__import__('nbdist').current()._session._thread.runner.pool.launcher.join_info.secret_key")
    assert not any(key in str(psutil.Process(pid).cmdline()) for host in site.hosts for pid in host.processes())

    laptop.sh("ip link set to-b nomaster")
    site.run("__import__('threading').Event().wait(12)")  # the stall itself
    laptop.sh("ip link set to-b master eth0")
    assert site.ranks(f"{SUM} + kept") == [10, 11, 12, 13]

    site.manager.signal_kernel(signal.SIGKILL)
    until(lambda: all(map(is_clean, site.hosts)))


@pytest.mark.long
def test_a_named_world_is_retried_after_it_loses_its_kernel_and_then_a_node(site, world):
    laptop, _, b = site.hosts
    run = LongRun(site.folder)
    expected = run.undisturbed(world, kind="fsdp")
    with Shell(site.folder) as shell:
        with laptop.kernel(site.folder, **shell.environment) as first:
            first.run(f"{START} -n 2 --hosts a,b --name night --autosave auto --autosave-every 1s")
            first.run(f"%%distributed\n{run.setup('fsdp')}")
            run.hold()
            first.start(f"%%distributed --retry 3{LOOP}")
            run.wait_for_steps(20)
            first.manager.signal_kernel(signal.SIGKILL)
        until(lambda: shell.stand_in("night"))
        for process in map(psutil.Process, b.processes()):
            if process.name() != "sshd":
                process.kill()
        until(lambda: "New ranks loaded the autosave" in shell("status", "night"), 90)
        run.release()
        with laptop.kernel(site.folder, **shell.environment) as second:
            second.run("%distributed attach night\n%distributed wait")
            assert second.ranks("weights(), losses") == expected
            second.run("%distributed stop")
    assert (run.home / "above-1").read_text() == "."


@pytest.mark.long
def test_an_open_connection_is_shared_and_left_as_it_was(site):
    laptop, _, b = site.hosts
    laptop.sh("ssh -fNM -oClearAllForwardings=yes -oPermitLocalCommand=no -oRemoteCommand=none b")
    (site.folder / "key.pub").write_text("")  # Nobody can log in any more, as if b asked for a second factor.
    before = listeners(b)
    assert site.ranks(SUM, "--launcher ssh --hosts b") == [3, 3]
    site.run("%distributed stop")
    until(lambda: listeners(b) == before and not b.files())
    laptop.sh("ssh -O check b")
