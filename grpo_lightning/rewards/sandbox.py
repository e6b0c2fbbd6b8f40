"""Runs untrusted Python inside bubblewrap, under limits."""

import errno
import json
import os
import platform
import shutil
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO, NamedTuple

MB = 2**20
NOBODY = 65534
# Added to the program's time limit. A sandbox that takes even longer counts as broken.
SECONDS_TO_START = 60.0
PYTHON = Path(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info))
SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64")
# A fixed hash seed makes the order of sets, and so the reward, repeatable. The other two variables keep libraries
# within the limits on threads and memory.
ENVIRONMENT = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}

INSTALL = (
    "Install bubblewrap 0.8 or later, with `apt install bubblewrap`, `dnf install bubblewrap` or, without root,"
    " `conda install -c conda-forge bubblewrap`."
)
ALLOW_NAMESPACES = (
    "bubblewrap needs user namespaces. Start a Docker container with `--security-opt seccomp=unconfined --security-opt"
    " apparmor=unconfined --security-opt systempaths=unconfined`. On a host, `sysctl user.max_user_namespaces` must be"
    " above 0, and Ubuntu 24.04 needs an AppArmor profile that allows `userns` for bwrap."
)
PROCESS_LIMIT_PROBE = """
import os
try:
    os.fork()
except BlockingIOError:
    print("limited")
"""

# The numbers of system calls, on x86-64 and on 64-bit Arm.
MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
SOCKET, CLONE, PRLIMIT = (41, 198), (56, 220), (302, 261)
FORBIDDEN_CALLS = {
    "unshare": (272, 97),  # In a namespace of its own, a program could mount a disk with no limit.
    "memfd_create": (319, 279),  # These four hold memory that belongs to no process.
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "add_key": (248, 217),  # These three reach the user's keys in the kernel.
    "request_key": (249, 218),
    "keyctl": (250, 219),
}
# The calls from here on include io_uring, clone3 and others that could bypass the filter. libc works without them.
FIRST_NEW_CALL = 425
CLONE_NEWUSER = 0x10000000


class SandboxError(RuntimeError):
    """The sandbox is missing or has failed. The program under test is not at fault."""


class Program(NamedTuple):
    """A script and its input. If `call` is set, `code` runs as a module, followed by `imports` and then `call`."""

    code: str
    stdin: str = ""
    call: str = ""
    imports: str = ""


class Report(NamedTuple):
    """How a program ended, and what it wrote.

    `ending` is "finished", "error", "timeout", "memory_limit" or "output_limit". The other fields are untrusted.
    """

    ending: str
    stdout: str
    stderr: str
    value: str


class Cancel:
    """Lets any thread end running sandboxes. Each sandbox that was started with this object watches its pipe."""

    def __init__(self) -> None:
        self.reader, self._writer = _pipe()
        self.is_set = False

    def set(self) -> None:
        self.is_set = True
        self._writer.write(b"!")

    def close(self) -> None:
        self.reader.close()
        self._writer.close()


@dataclass(frozen=True)
class Sandbox:
    """The limits of one run of a program, and the installed packages that it may import."""

    seconds: float
    memory_mb: int
    processes: int
    output_mb: int
    disk_mb: int
    packages: tuple[str, ...]

    def check(self) -> None:
        """Refuse a sandbox in which even a correct program would fail, or which does not limit processes."""
        imports = "".join(f"import {name}\n" for name in self.packages)
        with closing(Cancel()) as cancel:
            report = replace(self, seconds=SECONDS_TO_START).run(Program(f"{imports}import decimal"), cancel)
            if report.ending != "finished":
                raise SandboxError(
                    f"A program that only imports modules fails in the sandbox ({report.ending}). Raise `memory_mb`, or"
                    f" add what is missing to `packages`. {report.stderr.strip()[-300:]}"
                )
            report = replace(self, seconds=SECONDS_TO_START, processes=1).run(Program(PROCESS_LIMIT_PROBE), cancel)
        if report.stdout != "limited\n":
            raise SandboxError("The sandbox cannot limit processes for this user. Train as a user other than root.")

    def run(self, program: Program, cancel: Cancel) -> Report:
        """Run `program` in a new sandbox. All of the sandbox's processes have ended when this returns."""
        try:
            return self._run_once(program, cancel)
        except SandboxError:
            if cancel.is_set:
                raise
            return self._run_once(program, cancel)  # Retry: a signal for the trainer may have ended the sandbox.

    def _run_once(self, program: Program, cancel: Cancel) -> Report:
        bwrap = _find_bwrap()
        user = NOBODY if _must_change_user() else None
        limits = {"memory": self.memory_mb * MB, "output": self.output_mb * MB, "processes": self.processes}
        job = json.dumps(
            program._asdict() | limits | {"seconds": self.seconds, "user": user, "cancel": cancel.reader.fileno()}
        )
        command = [bwrap, *self._options(io_bytes=len(job) + (self.output_mb + 1) * MB)]
        try:
            with _started(command, cancel, user) as process:
                report, errors = process.communicate(job.encode(), self.seconds + SECONDS_TO_START)
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = error if isinstance(error, OSError) else "it does not respond."
            raise SandboxError(f"The sandbox has failed: {cause}") from None
        if process.returncode or not report:
            cause = errors.decode(errors="replace").strip()[-500:] or f"bwrap ended with status {process.returncode}."
            is_denied = any(words in cause for words in ("namespace", "not permitted", "Permission denied"))
            fix = INSTALL if "Unknown option" in cause else ALLOW_NAMESPACES if is_denied else ""
            raise SandboxError(f"The sandbox has failed: {cause}\n{fix}".strip())
        return Report(**json.loads(report))

    def _options(self, io_bytes: int) -> list[str]:
        options = ["--unshare-all", "--unshare-user", "--die-with-parent", "--new-session", "--as-pid-1"]
        options += ["--cap-drop", "ALL", "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
        options += ["--size", str(io_bytes), "--tmpfs", "/io"]
        options += ["--perms", "1777", "--size", str(self.disk_mb * MB), "--tmpfs", "/tmp"]
        options += ["--perms", "1777", "--size", str(MB), "--tmpfs", "/dev/shm"]  # For the locks of `multiprocessing`.
        options += _python_mounts()
        for path in dict.fromkeys(path for name in self.packages for path in _package_files(name)):
            options += _read_only(path, Path("/packages", path.name))
        options += _read_only(Path(__file__).with_name("_sandbox_runner.py"), Path("/runner.py"))
        return [*options, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]


def _find_bwrap() -> str:
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise SandboxError("`CodeTests` runs code in a sandbox, which needs Linux on x86-64 or 64-bit Arm.")
    # The programs of a virtual or conda environment are on PATH only if the environment is activated.
    if found := shutil.which("bwrap", path=Path(sys.prefix, "bin")) or shutil.which("bwrap"):
        return found
    raise SandboxError(f"`CodeTests` needs a sandbox, and the program `bwrap` was not found. {INSTALL}")


def _must_change_user() -> bool:
    """Whether to run the program as `nobody`, because the kernel does not limit the number of root's processes.

    A container may have no user but root. `Sandbox.check` then tests whether the limit works.
    """
    users = Path("/proc/self/uid_map")  # This file is missing if the kernel has no user namespaces.
    ranges = [map(int, line.split()) for line in users.read_text().splitlines()] if users.exists() else []
    return os.getuid() == 0 and any(first <= NOBODY < first + count for first, _, count in ranges)


@contextmanager
def _started(command: list[str], cancel: Cancel, user: int | None) -> Iterator[subprocess.Popen[bytes]]:
    with ExitStack() as stack:
        rules, rules_in, info, info_in, gate, gate_in = map(stack.enter_context, (*_pipe(), *_pipe(), *_pipe()))
        rules_in.write(_system_call_filter())
        rules_in.close()
        passed = [cancel.reader.fileno(), rules.fileno()]
        command = [*command, "--seccomp", str(rules.fileno())]
        if user:
            # bwrap cannot start as that user, because Python may be in root's home folder. So bwrap waits while
            # both users are mapped into the sandbox, and the runner changes user before the program starts.
            passed += [info_in.fileno(), gate.fileno()]
            command += ["--info-fd", str(info_in.fileno()), "--userns-block-fd", str(gate.fileno())]
            command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        command += [str(PYTHON), "-S", "-P", "-B", "-X", "utf8", "-X", "int_max_str_digits=0", "/runner.py"]
        pipe = subprocess.PIPE
        # A new session keeps Ctrl-C from reaching the sandbox.
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=ENVIRONMENT, pass_fds=passed, start_new_session=True
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        info_in.close()
        if user and (details := info.read()):
            try:
                for name, own in (("uid_map", os.getuid()), ("gid_map", os.getgid())):
                    users = "".join(f"{number} {number} 1\n" for number in {own, user})
                    Path(f"/proc/{json.loads(details)['child-pid']}/{name}").write_text(users)
            except OSError as error:
                gate_in.close()  # Releases bwrap's waiting child, which then fails because no user is mapped.
                process.communicate(timeout=SECONDS_TO_START)
                raise SandboxError(
                    f"The sandbox cannot change to an unprivileged user: {error}. Give root the capabilities SETUID,"
                    " SETGID and SETFCAP, or train as another user."
                ) from None
            gate_in.write(b"!")
        yield process


def _pipe() -> tuple[BinaryIO, BinaryIO]:
    reader, writer = os.pipe()
    return os.fdopen(reader, "rb", 0), os.fdopen(writer, "wb", 0)


def _python_mounts() -> list[str]:
    """Mount options for Python and the libraries. The rest of /usr is hidden, because projects may be in /usr/src."""
    options, folders, hidden = [], [], []
    own = (Path(sys.base_prefix, name) for name in ("lib", sys.platlibdir))
    for folder in dict.fromkeys([*map(Path, SYSTEM_LIBRARIES), *own]):
        if folder.is_symlink() and str(folder) in SYSTEM_LIBRARIES:
            options += ["--symlink", str(folder.readlink()), str(folder)]
        elif folder.is_dir():
            options += _read_only(folder)
            folders.append(folder)
    for folder in folders:
        # Hide installed packages: they may include the user's project, and so the expected answers.
        hidden += [path for path in folder.glob("python*/*-packages") if not path.parent.is_symlink()]
        projects = [path for path in (Path.cwd(), Path(sys.prefix)) if folder in path.parents]
        hidden += [path for path in projects if not Path(os.__file__).is_relative_to(path)]
    for path in hidden:
        if not path.is_symlink() and set(hidden).isdisjoint(path.parents):
            options += ["--tmpfs", str(path), "--remount-ro", str(path)]
    return [*options, *_read_only(PYTHON), "--ro-bind-try", "/etc/ld.so.cache", "/etc/ld.so.cache"]


def _package_files(name: str) -> list[Path]:
    spec = find_spec(name) if name.isidentifier() else None
    path = Path(spec.origin or "") if spec else Path()
    path = path.parent if path.stem == "__init__" else path
    if path.parent.name not in ("site-packages", "dist-packages"):
        raise ValueError(
            f"`packages` has {name!r}, which is not installed in site-packages. Use the package's import name,"
            " and install it without `--editable`, which would expose its source folder to the sandbox."
        )
    return [path, *path.parent.glob(f"{name}*.libs")]  # A wheel keeps its shared libraries beside the package.


def _read_only(source: Path, target: Path | None = None) -> list[str]:
    target = target or source
    # Without `--dir`, bwrap would make the parent folders readable only by their owner.
    return ["--dir", str(target.parent), "--ro-bind", str(source), str(target)]


def _system_call_filter() -> bytes:
    """A seccomp program. Each instruction is (operation, steps to skip if true, steps to skip if false, operand)."""
    load, if_equal, if_at_least, if_any_bit, finish = 0x20, 0x15, 0x35, 0x45, 0x06
    call, machine, first_argument = (load, 0, 0, 0), (load, 0, 0, 4), (load, 0, 0, 16)
    allow, deny = (finish, 0, 0, 0x7FFF0000), (finish, 0, 0, 0x50000 | errno.ENOSYS)
    column = list(MACHINES).index(platform.machine())
    steps = [machine, (if_equal, 1, 0, MACHINES[platform.machine()]), deny]
    steps += [call, (if_at_least, 0, 1, FIRST_NEW_CALL), deny]
    for numbers in FORBIDDEN_CALLS.values():
        steps += [(if_equal, 0, 1, numbers[column]), deny]
    for numbers, is_denied in (
        (CLONE, (if_any_bit, 0, 1, CLONE_NEWUSER)),
        (SOCKET, (if_equal, 1, 0, socket.AF_UNIX)),  # Some other socket types escape a network namespace.
        (PRLIMIT, (if_equal, 1, 0, 0)),  # A program may set its own limits, but not the runner's.
    ):
        steps += [(if_equal, 0, 4, numbers[column]), first_argument, is_denied, deny, allow]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, allow])
