"""Compiles a kernel again, with other options."""

from typing import Any


def compiled_with(binary: Any, options: dict[str, Any]) -> Any:
    """`binary` is a CompiledKernel. Its other options stay as they are."""
    import triton

    # Triton's cache has turned tuples into lists, which it does not take back. Those options keep their defaults.
    kept = {name: value for name, value in binary.metadata._asdict().items() if not isinstance(value, list)}
    return triton.compile(binary.src, binary.metadata.target, kept | options)
