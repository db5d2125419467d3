"""The GPU's random generators. Underneath each is the CPU's, but its state has a card's form: a seed and an offset.

Libraries read that state, and advance the offset, to draw Philox numbers in kernels of their own.
"""

import struct
import zlib
from collections.abc import Callable
from typing import Any

import torch

_STATE = struct.Struct("<QQ")
_GENERATOR = torch.Generator
# The state of the CPU's generator behind each state that was given out, by its seed and its offset's upper half.
_sources: dict[tuple[int, int], bytes] = {}


class _HostGenerator(torch.Generator):
    pass


class _GpuGenerator(torch.Generator):
    """torch's operators draw from `_source`. The offset's upper half tells its state, so a draw changes the offset."""

    device = torch.device("cuda", 0)

    def __init__(self) -> None:
        self._source: torch.Generator = self
        self._advance = 0  # What libraries have added to the offset.

    def _drawn(self) -> int:
        """The part of the offset that stands for what torch's operators have drawn. It is 0 after seeding."""
        source, seed = _bytes(_GENERATOR.get_state(self._source)), self.initial_seed()
        is_fresh = source == _bytes(_GENERATOR().manual_seed(seed).get_state())
        number = 0 if is_fresh else zlib.crc32(source) >> 2
        _sources[seed, number] = source
        return number << 32

    def manual_seed(self, seed: int) -> Any:
        _GENERATOR.manual_seed(self, int(seed))
        _GENERATOR.manual_seed(self._source, int(seed))
        self._advance = 0
        return self

    def initial_seed(self) -> int:
        return _GENERATOR.initial_seed(self._source)

    def get_offset(self) -> int:
        return self._drawn() + self._advance

    def set_offset(self, offset: int) -> Any:
        if source := _sources.get((self.initial_seed(), offset >> 32)):
            _GENERATOR.set_state(self._source, _tensor(source))
        self._advance = offset - self._drawn()
        return self

    def get_state(self) -> torch.Tensor:
        return _tensor(_STATE.pack(self.initial_seed(), self.get_offset()))

    def set_state(self, state: torch.Tensor) -> Any:
        if len(given := _bytes(state)) != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        seed, offset = _STATE.unpack(given)
        if seed != self.initial_seed() or not offset >> 32:
            self.manual_seed(seed)
        return self.set_offset(offset)

    def __reduce__(self) -> Any:
        return _GpuGenerator, (), (_bytes(_GENERATOR.get_state(self._source)), self._advance)

    def __setstate__(self, state: Any) -> None:
        _GENERATOR.set_state(self, _tensor(state[0]))
        self._advance = state[1]


def _bytes(state: torch.Tensor) -> bytes:
    return state.numpy(force=True).tobytes()


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def check_generator(generator: object, on_gpu: bool) -> None:
    """Raise as torch does for one of the other side. One that was made out of sight serves both."""
    if isinstance(generator, _HostGenerator if on_gpu else _GpuGenerator):
        wanted, found = ("cuda", "cpu") if on_gpu else ("cpu", "cuda")
        raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'")


def generator_class() -> type:
    """What takes the place of `torch.Generator`."""
    real = torch.Generator

    class Kind(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    class Generator(real, metaclass=Kind):  # type: ignore[misc, valid-type]
        def __new__(cls, device: Any = "cpu") -> Any:
            on_gpu = isinstance(device, int) or torch.device(device or "cpu").type == "cuda"
            return _GpuGenerator() if on_gpu else _HostGenerator()

    return Generator


def generator_api() -> dict[str, Callable[..., Any] | tuple[torch.Generator]]:
    """The names in `torch.cuda` that deal with the default generator, which draws from the CPU's default one."""
    default = _GpuGenerator()
    default._source = torch.default_generator
    return {
        **dict.fromkeys(("manual_seed", "manual_seed_all"), default.manual_seed),
        "initial_seed": default.initial_seed,
        "default_generators": (default,),
        "get_rng_state": lambda *_, **__: default.get_state(),
        "set_rng_state": lambda state, *_, **__: default.set_state(state),
    }
