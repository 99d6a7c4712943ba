"""The way into a pod: keys made for it alone, the command that it boots, and one SSH session."""

import base64
import functools
import io
import os
import shlex
import shutil
import subprocess
import tarfile
import threading
from contextlib import suppress
from pathlib import Path

from nestrl.compute.remote import NOT_SENT, PACKAGE
from nestrl.compute.remote.wire import Wire
from nestrl.compute.runpod.api import Address
from nestrl.types.errors import Fault, UserError
from nestrl.types.runpod import RunpodSettings

_OPTIONS = (
    "BatchMode=yes",
    "IdentitiesOnly=yes",
    "IdentityAgent=none",
    "HostKeyAlias=pod",
    "UserKnownHostsFile=known_hosts",
    "StrictHostKeyChecking=yes",
    "ConnectTimeout=30",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=8",
)


def require_ssh() -> None:
    for program in ("ssh", "ssh-keygen"):
        if not shutil.which(program):
            raise UserError(f"pods are reached with {program}; install OpenSSH's client")


def container(folder: Path, settings: RunpodSettings) -> tuple[str, dict[str, str]]:
    """A pod's command and environment. Its host key is made here, so that no other can answer."""
    for key in ("client_key", "host_key"):
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "nestrl", "-f", key]
        subprocess.run(keygen, cwd=folder, check=True, stdin=subprocess.DEVNULL)
    (folder / "known_hosts").write_text(f"pod {(folder / 'host_key.pub').read_text()}")
    run_boot = "import base64,os;exec(base64.b64decode(os.environ['NESTRL_BOOT']))"
    return f'{shlex.quote(settings.python)} -c "{run_boot}"', {
        "NESTRL_BOOT": _encoded(Path(__file__).with_name("boot.py")),
        "NESTRL_HOST_KEY": _encoded(folder / "host_key"),
        "NESTRL_RUNPOD_URL": settings.url,
        "NESTRL_SILENCE_SECONDS": str(settings.silence_seconds),
        "PUBLIC_KEY": (folder / "client_key.pub").read_text().strip(),
    }


class Session:
    """It sends this very nestrl, so that both ends agree, and then shows that we live."""

    def __init__(self, folder: Path, address: Address, log: Path, ping_seconds: float) -> None:
        options = [word for option in _OPTIONS for word in ("-o", option)]
        target = ["-p", str(address.port), "-l", address.username, "--", address.host]
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as errors:
            self._process = subprocess.Popen(
                ["ssh", "-T", "-F", "none", "-i", "client_key", *options, *target, "nestrl"],
                cwd=folder,
                env={"PATH": os.environ.get("PATH", os.defpath)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                process_group=0,
            )
        assert self._process.stdin and self._process.stdout
        self.wire = Wire(self._process.stdout, self._process.stdin)
        self._ping_seconds = ping_seconds
        self._closed = threading.Event()

    def start(self) -> None:
        self.wire.send_bytes(b"%012d%b" % (len(_archive()), _archive()))
        threading.Thread(target=self._ping, daemon=True).start()

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        """From any thread. Whoever waits on the wire gets a fault."""
        self._closed.set()
        self._process.kill()
        self._process.wait()

    def was_refused(self) -> bool:
        """Whether ssh itself failed, as it does until the pod's sshd is up."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(2) == 255
        return False

    def _ping(self) -> None:
        with suppress(Fault):
            while not self._closed.wait(self._ping_seconds):
                self.wire.send()


@functools.cache
def _archive() -> bytes:
    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if any(map(Path(member.name).match, NOT_SENT)) else member

    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", dereference=True) as archive:
        archive.add(PACKAGE, "nestrl", filter=wanted)
    return data.getvalue()


def _encoded(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()
