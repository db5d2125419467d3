"""A candidate's trials on disk: a log with a line of JSON for each, and a copy of every version."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from filelock import FileLock, Timeout

from rooflab.errors import RooflabError
from rooflab.files import PathLike, read_text, write_atomic

_LIMIT_MIB = 16


class Entry(msgspec.Struct, frozen=True):
    """One trial. `best_us` is the best version so far, timed again beside this one; `speedup` is over that.

    `imports` has the hash of each of the user's modules that it imported, by its path from the file's folder.

    A `modelled` trial's times are predictions, by the `model` and compiler that it names. A script or a program was
    checked with its `arguments`, and timed with those in `size`. `work` has the bytes and the FLOPs that it was found
    to need, and `torch_us` the floor of torch's own operators beside them. `kernels` has each kernel's calls.
    """

    trial: int
    verdict: Literal["keep", "revert"]
    reason: str
    gpu: str
    date: str = ""
    note: str = ""
    kernel: str | None = None
    size: str | None = None
    dtype: str | None = None
    evidence: str = "measured"
    time_us: float | None = None
    low_us: float | None = None
    high_us: float | None = None
    best_us: float | None = None
    speedup: float | None = None
    pct_roof: float | None = None
    pct_achievable: float | None = None
    imports: dict[str, str | None] = {}
    model: str | None = None
    arguments: list[str] = []
    work: dict[str, float] = {}
    torch_us: float | None = None
    kernels: dict[str, int] = {}

    def __post_init__(self) -> None:
        if self.verdict == "keep" and not self.time_us:
            raise ValueError("a version that was kept has a time")

    @property
    def problem(self) -> str:
        """Such as `large in bf16`."""
        return f"{self.size} in {self.dtype}" if self.dtype else self.size or "its own size"

    def changed_imports(self, file: Path) -> list[str]:
        return [name for name, was in self.imports.items() if file_hash(file.parent / name) != was]


def file_hash(path: PathLike) -> str | None:
    """Of its lines, however they end; None if it is gone."""
    if not Path(path).is_file():
        return None
    return hashlib.sha256(b"\n".join(Path(path).read_bytes().splitlines())).hexdigest()[:16]


@dataclass(frozen=True)
class TrialLog:
    """`suffix` is that of the file whose versions it keeps."""

    folder: Path
    suffix: str = ".py"

    @property
    def path(self) -> Path:
        return self.folder / "log.jsonl"

    def copy_of(self, trial: int) -> Path:
        return self.folder / f"{trial:03}{self.suffix}"

    def _lines(self) -> list[str]:
        return read_text(self.path, _LIMIT_MIB).rstrip().split("\n") if self.path.exists() else []

    def entries(self) -> list[Entry]:
        entries = []
        for number, line in enumerate(self._lines(), 1):
            try:
                entries += [msgspec.json.decode(line, type=Entry)] if line.strip() else []
            except (msgspec.DecodeError, RecursionError) as error:
                what = f"line {number} of {self.path} is damaged ({error!s:.200})"
                raise RooflabError(f"{what}; fix or delete that line") from None
        return entries

    def kept(self) -> list[Entry]:
        return [entry for entry in self.entries() if entry.verdict == "keep"]

    def read_copy(self, trial: int) -> bytes:
        try:
            return self.copy_of(trial).read_bytes()
        except OSError as error:
            raise RooflabError(
                f"cannot read {self.copy_of(trial)}: {error.strerror}; put it back, or start anew with --log DIR"
            ) from None

    def next_number(self) -> int:
        """Past every copy too: one may lack its line, and must not be overwritten."""
        copies = [int(copy.stem) for copy in self.folder.glob(f"*{self.suffix}") if copy.stem.isdecimal()]
        return 1 + max([0, *copies, *(entry.trial for entry in self.entries())])

    def append(self, entry: Entry, content: bytes) -> None:
        write_atomic(self.copy_of(entry.trial), content)
        write_atomic(self.path, "\n".join([*self._lines(), msgspec.json.encode(entry).decode(), ""]))

    def keep_safe(self, content: bytes) -> Path:
        """Where a copy of `content` lies. If it never had a trial, one is made."""
        for copy in sorted(self.folder.glob(f"*{self.suffix}")):
            if copy.read_bytes() == content:
                return copy
        copy = self.copy_of(self.next_number())
        write_atomic(copy, content)
        return copy

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Two trials at once would spoil each other's times, and each miss the other's verdict."""
        lock = FileLock(self.folder / ".lock", timeout=0)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise RooflabError(f"another trial is using {self.folder}; wait for it to end") from None
        except OSError as error:
            raise RooflabError(f"cannot write {self.folder}: {error.strerror}; --log chooses another folder") from None
        try:
            yield
        finally:
            lock.release()
