"""Test hosts with a real sshd. Each has a home of its own, and sees neither the project's folder nor its runs."""

import os
import re
import shlex
import shutil
import subprocess
import sys

from support import preloading
from support.needs import need_programs
from support.runs import ROOT, TRAIN, arguments, wait_until

ONLY_PORTS = (
    "nft 'add table ip t; add chain ip t in {{ type filter hook input priority 0; }}; "
    "add rule ip t in iifname != lo tcp dport != {{ {} }} tcp flags == syn drop'"
)


class Lab:
    """The user sits at `here`, in `project`. Their ssh reads `config`, in place of ~/.ssh/config."""

    def __init__(self, hosts, start, directory, here="n1", project="project"):
        need_programs("ps", "ssh", "sshd", "ssh-keygen")
        self.hosts, self._start, self.directory, self._here = hosts, start, directory, here
        self.project = directory / "private" / project
        self.run_dir = self.project / "run"
        self.project.mkdir(parents=True)
        self.config, self.known_hosts = directory / "ssh_config", directory / "known_hosts"
        for name in ("user_key", "host_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / name], check=True)
        self.known_hosts.write_text(f"* {(directory / 'host_key.pub').read_text()}")
        self.config.write_text(
            f"IdentityFile {directory}/user_key\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {self.known_hosts}\nGlobalKnownHostsFile /dev/null\n"
        )
        (ssh := directory / "bin" / "ssh").parent.mkdir()
        ssh.write_text(f'#!/bin/sh\necho "$1" >> {directory}/calls\nexec {shutil.which("ssh")} -F {self.config} "$@"\n')
        ssh.chmod(0o755)

    def home(self, host):
        (home := self.directory / "homes" / f"{host}'s home").mkdir(parents=True, exist_ok=True)
        return home

    def serve(self, *names, hidden=(), settings=(), setup="true"):
        """Starts sshd, with no forwarding unless `settings` allow it. `setup` runs first, among its mounts."""
        variables = "OMP_WAIT_POLICY=PASSIVE CUDA_VISIBLE_DEVICES="
        if (server := os.environ.get(preloading.VARIABLE)) and sys.prefix not in hidden:
            variables += f" PYTHONPATH={preloading.HOOK} {preloading.VARIABLE}={server}"
        for name in names:
            hiding = [f"mount -t tmpfs tmpfs {own}" for own in (self.project.parent, ROOT / "src", *hidden)]
            line = " && ".join(["mkdir -p /run/sshd", *hiding, setup, 'exec "$@"'])
            own = [
                *settings,
                f"AuthorizedKeysFile={self.directory}/user_key.pub",
                f'SetEnv="HOME={self.home(name)}" {variables}',
                *("StrictModes=no", "PidFile=none", "UsePAM=yes", "AllowTcpForwarding=no", "PermitRootLogin=yes"),
            ]
            sshd = [shutil.which("sshd"), "-D", "-f", "/dev/null", "-h", self.directory / "host_key"]
            self._start(*self.hosts.on(name, "sh", "-c", line, "-", *sshd, *(f"-o{each}" for each in own)))
        for name in names:
            wait_until(lambda name=name: 22 in dict(map(reversed, self.hosts.listening(name))))

    def command(self, *words):
        environment = {"PATH": f"{self.directory}/bin:{os.environ['PATH']}"}
        return self._start(*self.hosts.on(self._here, *words), directory=self.project, environment=environment)

    def arguments(self, *overrides, **described):
        """With relative paths, since the project's name may be one that Hydra needs in quotes."""
        return [word.replace(f"{self.project}/", "") for word in arguments(self.project, *overrides, **described)]

    def train(self, hosts, *overrides, flags=(), **described):
        words = self.arguments("topology=ssh", f"topology.hosts=[{hosts}]", *overrides, **described)
        return self.command(*TRAIN, *flags, *words)

    def type(self, line):
        """A command as a run prints it."""
        return self.command(*TRAIN, *shlex.split(line)[2:])

    def logins(self):
        """One entry for each time that ssh was called to log in."""
        calls = self.directory / "calls"
        return [word for word in calls.read_text().split() if word != "-G"] if calls.exists() else []

    def leftovers(self):
        """The command lines of a run's processes, on any host: every Python, and every ssh."""
        return [
            line for line in self.hosts.command_lines() if re.search(r"python|/ssh -F", line) and "sshd" not in line
        ]
