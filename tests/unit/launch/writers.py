"""Targets that change files in every way, for the tests of contained writes."""

import concurrent.futures
import contextlib
import ctypes
import errno
import fcntl
import glob
import importlib
import mmap
import multiprocessing
import os
import random
import shutil
import socket
import sqlite3
import stat
import struct
import subprocess
import sys
import time
from pathlib import Path


def describe(folder, with_times=False):
    """Everything under `folder`, by relative path."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            status = path.lstat()
            content = (
                os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            )
            times = [status.st_mtime_ns, status.st_ctime_ns, status.st_nlink] * with_times
            found[str(path.relative_to(folder))] = [status.st_mode, content, *times]
    return found


def make_files(root):
    for name in (
        "work/a/a",
        "work/a/b/a",
        "work/a/b/c/d/e/f/a",
        "work/b",
        "outside/a",
        "outside/b",
    ):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"the user's {name}")
    os.link(root / "outside/a", root / "work/a/c")
    os.symlink("../outside", root / "work/c")
    os.symlink("../outside/b", root / "work/d")
    (root / "work/many").mkdir()
    for number in range(600):  # more than one call lists
        (root / "work/many" / f"{number:060}").touch()
    with contextlib.closing(sqlite3.connect(root / "outside/runs.db")) as database:
        database.executescript("create table runs(step); insert into runs values (500);")


def in_every_way(root):
    """Returns what it reads back."""
    os.chdir(f"{root}/work")
    seen = []
    with open("a/c", "a") as hard_link:
        hard_link.write(" and more")
    with open("d", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:3] = b"THE"
    seen += [Path("../outside/a").read_text(), Path("c/b").read_text()]
    with contextlib.closing(sqlite3.connect("c/runs.db")) as database:
        database.executescript("pragma journal_mode=wal; insert into runs values (15);")
    with contextlib.closing(sqlite3.connect("c/runs.db")) as database:
        seen.append(str(database.execute("select * from runs").fetchall()))
    os.remove("c/runs.db")

    reading = os.open("b", os.O_RDONLY)
    os.fchmod(reading, 0o600)
    os.utime(reading, (1, 2))
    seen.append(os.stat("b").st_mtime)
    with open(f"/proc/self/fd/{reading}", "a") as again:
        again.write("!")
    os.truncate("a/a", 3)
    os.chmod("a", 0o700)
    os.utime("a/b", (3, 4))
    seen += [os.stat("a/b").st_mtime, Path("b").read_text(), Path("a/a").read_text()]

    folder = os.open("a/b", os.O_RDONLY)
    os.rename("a", "moved")
    os.unlink("a", dir_fd=folder)
    os.mkdir("new", dir_fd=folder)
    seen += [sorted(os.listdir(folder)), sorted(glob.glob("moved/*/*"))]
    os.chdir("moved/b/new")
    seen.append(os.path.relpath(os.getcwd(), root))
    Path("tool").write_text("#!/bin/sh\necho ran > ../output\n")
    os.chmod("tool", 0o755)
    subprocess.run(["./tool"], check=True)
    os.chdir("../../..")
    ctypes.CDLL(None).creat(b"moved/a", 0o644)

    assert ctypes.CDLL(None).renameat2(-100, b"b", -100, b"many", 2) == 0  # exchanges them
    seen.append(Path("many").read_text())
    assert ctypes.CDLL(None).renameat2(-100, b"b", -100, b"many", 2) == 0
    unnamed = os.open(".", os.O_TMPFILE | os.O_WRONLY)
    os.write(unnamed, b"named later")
    os.link(f"/proc/self/fd/{unnamed}", "named", src_dir_fd=folder)

    for entry in os.scandir("many"):
        os.remove(entry)
    os.rmdir("many")
    shell = "cp -a moved kept && rm -r moved && mv d e && sed -i s/user/run/ c/a && ln b f && ls"
    seen.append(subprocess.check_output(shell, shell=True))
    shutil.copytree("kept", "copied")
    shutil.rmtree("kept/b")

    sys.dont_write_bytecode = True
    sys.path.insert(0, os.getcwd())
    for name in ("made_first", "made_second"):
        time.sleep(0.02)  # a real folder's time moves in ticks
        Path(f"{name}.py").write_text(f"NAME = {name!r}")
        seen.append(importlib.import_module(name).NAME)
    with multiprocessing.Manager() as manager:  # a socket in a temporary folder, and semaphores
        shared = manager.list()
        worker = multiprocessing.Process(target=lambda: shared.append(Path("b").write_text("w")))
        with multiprocessing.Lock():
            worker.start()
            worker.join()
        seen.append(list(shared))
    return [seen, describe(root)]


def at_random(root):
    """Seeded calls, many of which fail. Returns each one's result, and what is left."""
    os.chdir(f"{root}/work")
    rng = random.Random(0)

    def append(path, other):
        with open(path, "a") as file:
            file.write(other)

    calls = [
        *(append, os.rename, os.rename),
        lambda path, other: os.link(path, other) if not os.path.islink(path) else None,
        lambda path, other: os.symlink(other, path),
        lambda path, other: Path(path).write_text(other),
        lambda path, _: Path(path).touch(exist_ok=False),
        lambda path, _: Path(path).read_text(),
        lambda path, _: sorted(os.listdir(path))[:9],
        lambda path, _: stat.S_IFMT(os.lstat(path).st_mode),
        lambda path, _: os.chmod(path, 0o750),
        *[lambda path, _: os.mkdir(path)] * 3,
        *[lambda path, _: os.unlink(path)] * 3,
        lambda path, _: os.rmdir(path),
    ]
    results = []
    for _ in range(3000):
        path, other = ("/".join(rng.choices("abcd", k=rng.randint(1, 3))) for _ in range(2))
        try:
            results.append([path, other, rng.choice(calls)(path, other)])
        except OSError as error:
            results.append([path, other, errno.errorcode[error.errno]])
    return [results, describe(root)]


def share(payload):
    """Each rank leaves files and waits for the other's. Returns what was there at first."""
    root, scratch, memory = payload
    rank = int(os.environ["PADDLE_TRAINER_ID"])
    was_there = os.path.exists(f"{root}/outside/rank{rank}")
    if rank == 0:
        shutil.rmtree(f"{root}/work")  # the scratch folder is in it
    Path(f"{memory}-{rank}").write_text("shared")
    Path(scratch, f"rank{rank}").write_text("kept")
    Path(f"{root}/outside/rank{rank}").touch()
    while not os.path.exists(f"{root}/outside/rank{1 - rank}"):
        time.sleep(0.01)
    return [was_there, Path(f"{memory}-{1 - rank}").read_text(), os.path.exists(f"{root}/work")]


def set_flags_and_ignore_errors(path):
    no_dump = struct.pack("l", 0x40)
    with contextlib.suppress(BaseException), open(path) as file:
        fcntl.ioctl(file, 0x40086602, no_dump)


def append_and_ignore_errors(path):
    with contextlib.suppress(BaseException), open(path, "a") as file:
        file.write("more")


def abort(_):
    os.abort()


def sleep_for_ever(_):
    time.sleep(600)


def destroy_and_wait(payload):
    root, scratch = payload
    shutil.rmtree(f"{root}/outside")
    Path(f"{root}/work/b").write_text("lost")
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(scratch, "part").write_text(f"{os.getpid()} {child.pid}")
    os.rename(f"{scratch}/part", f"{scratch}/pids")
    child.wait()


def wait_during_first_write(root):
    """Returns what a thread, which waits in C with a time limit, receives and then reads."""
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 60, 0))

    def receive_and_read():
        count = ctypes.CDLL(None).recv(ours.fileno(), ctypes.create_string_buffer(1), 1, 0)
        return [count, Path(root, "work/b").read_text()]

    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(receive_and_read)
        time.sleep(0.1)
        Path(root, "work/b").write_text("new")
        time.sleep(0.1)
        theirs.send(b"!")
        return waiting.result()
