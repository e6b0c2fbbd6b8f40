"""The first process of a sandbox: it reads a job, runs its program under the limits, and prints a report.

It is run as a script, with only the standard library. When it exits, the kernel ends every other process in the
sandbox, and none of them can signal it.
"""

# Importing pathlib would slow down every test.
# ruff: noqa: PTH123, PTH208
import __future__

import ctypes
import json
import os
import resource
import select
import signal
import site
import sys
import time
import types

TICK_SECONDS = 0.02
PR_SET_DUMPABLE = 4
OUT_OF_MEMORY = 99
# The kernel keeps about this much for each file, and a folder's size limit does not count it.
BYTES_PER_FILE = 1024
# The program's file descriptors 0 to 3.
STREAMS = ("stdin", "stdout", "stderr", "value")


def encoded(value: object) -> object:
    """Encode a value for JSON, with containers as [type name, items]. A subclass is reduced to its built-in type."""
    if isinstance(value, int) and value.bit_length() > 64:
        return ["int", hex(value)]  # Python refuses to read very long decimal numbers.
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", str(value)]
    if isinstance(value, dict):
        return ["dict", [encoded(pair) for pair in value.items()]]
    for kind in (list, tuple, set, frozenset):
        if isinstance(value, kind):
            return [kind.__name__, [encoded(item) for item in value]]
    if hasattr(value, "tolist"):
        return encoded(value.tolist())
    return ["object", None]


def confine(job: dict, streams: list[int]) -> None:
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    if job["user"]:
        os.setgroups([])
        os.setgid(job["user"])
        os.setuid(job["user"])
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1)
    limits = {
        resource.RLIMIT_AS: job["memory"],
        resource.RLIMIT_NPROC: job["processes"] + (not job["user"]),  # The runner counts if it is the same user.
        resource.RLIMIT_NOFILE: 256,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    site.setquit()  # Programs call `exit()`.


def run_program(job: dict) -> None:
    name = "solution" if job["call"] else "__main__"
    module = sys.modules[name] = types.ModuleType(name)
    # Solutions to exercises often annotate with `List` and do not import it.
    flags = __future__.annotations.compiler_flag if job["call"] else 0
    try:
        exec(compile(job["code"], "solution.py", "exec", flags), vars(module))
        if job["call"]:
            exec(job["imports"], vars(module))
            value = json.dumps(encoded(eval(job["call"], vars(module))))
            os.write(STREAMS.index("value"), value.encode())
    except MemoryError:
        sys.exit(OUT_OF_MEMORY)


def memory_in_use() -> int:
    """The bytes that all of the program's processes use together. The kernel only limits each process separately."""
    folders = map(os.statvfs, ("/tmp", "/io", "/dev/shm"))
    total = sum((folder.f_files - folder.f_ffree) * BYTES_PER_FILE for folder in folders)
    for name in os.listdir("/proc"):
        if name.isdigit() and name != "1":
            try:
                with open(f"/proc/{name}/statm") as file:
                    total += int(file.read().split()[1]) * resource.getpagesize()
            except (OSError, IndexError):
                continue  # The process has just ended.
    return total


def watch(job: dict, program: int, outputs: list[int]) -> str:
    deadline, cancel = time.monotonic() + job["seconds"], select.poll()
    cancel.register(job["cancel"], select.POLLIN)
    while True:
        signal.sigtimedwait([signal.SIGCHLD], TICK_SECONDS)
        ended, status = os.waitpid(-1, os.WNOHANG)
        if cancel.poll(0):
            sys.exit("The run was cancelled.")
        if sum(os.fstat(output).st_size for output in outputs) > job["output"]:
            return "output_limit"
        if ended == program:
            return {0: "finished", OUT_OF_MEMORY: "memory_limit"}.get(os.waitstatus_to_exitcode(status), "error")
        if memory_in_use() > job["memory"]:
            return "memory_limit"
        if time.monotonic() > deadline:
            return "timeout"


def main() -> None:
    job = json.load(sys.stdin)
    sys.path.append("/packages")
    # A program of the same user could otherwise reach this process's memory and pipes through /proc.
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    os.umask(0)
    streams = [os.open(f"/io/{name}", os.O_RDWR | os.O_CREAT, 0o666) for name in STREAMS]
    os.pwrite(streams[0], job["stdin"].encode(errors="replace"), 0)
    is_confined, confirm = os.pipe()
    if not (program := os.fork()):
        try:
            confine(job, streams)
        except Exception as error:
            os.write(confirm, repr(error).encode())
            raise
        os.write(confirm, b"yes")
        os.closerange(len(STREAMS), max(map(int, os.listdir("/proc/self/fd"))) + 1)
        run_program(job)
        return
    os.close(confirm)
    if (answer := os.read(is_confined, 1000)) != b"yes":
        sys.exit(f"The limits could not be set: {answer.decode()}")
    report = {"ending": watch(job, program, streams[1:])}
    for name, stream in zip(STREAMS[1:], streams[1:], strict=True):
        size = 0 if report["ending"] == "output_limit" else job["output"]
        report[name] = os.pread(stream, size, 0).decode(errors="replace")
    print(json.dumps(report))


if __name__ == "__main__":
    main()
