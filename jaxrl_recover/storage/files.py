"""Saving and loading, as safetensors with a format version. docs/saving.md gives the format."""

import contextlib
import dataclasses
import hashlib
import json
import os
import secrets
import shutil
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import UInt8

from jaxrl_recover._warnings import warn
from jaxrl_recover.inputs import as_path, would_wrap
from jaxrl_recover.numerics.arrays import is_key
from jaxrl_recover.storage.migrations import Arrays, Json, migrate

FORMAT_VERSION = 3
_FORMAT_NAME = "jaxrl_recover"
_MAX_HEADER = 100_000_000  # safetensors writes a header of more bytes, but cannot read it.
_MAX_DEPTH = 100  # Containers that are nested deeper could overflow Python's stack on loading.
_Registered = TypeVar("_Registered", bound=Callable[..., Any])
_REGISTRY: dict[str, type] = {}
Fields: TypeAlias = dict[str, Any]
"""What is saved of an object, by name."""


class Codec(NamedTuple):
    """How to save a class that has a schema of its own, or that needs a simulator to be loaded.

    Attributes:
        to_fields: Takes an instance, and returns what is saved of it.
        from_fields: Takes those fields and the simulator that `load` was given, and rebuilds it.
    """

    cls: type
    to_fields: Callable[[Any], Fields]
    from_fields: Callable[[Fields, object], object]


CODECS: dict[str, Codec] = {}
FUNCTIONS: dict[str, Callable[..., Any]] = {}


def register(cls: _Registered, name: str) -> _Registered:
    """Let a dataclass, a named tuple or an activation be saved, under a name that never changes.

    A class's fields may hold arrays, numbers, strings, None, tuples, lists, dicts with string keys,
    and other registered classes. Register it again before loading. A field that it gains later
    needs a default, which older files then get. Of an activation function, a file holds only the
    name and a few values, and `load` refuses a function that does not have those.

    Examples:
        >>> from collections import namedtuple
        >>> Pair = rr.register(namedtuple("Pair", "low high"), "mine.Pair")
        >>> rr.save("pair.safetensors", Pair(1, 2))
        >>> rr.load("pair.safetensors")
        Pair(low=1, high=2)
    """
    is_class = isinstance(cls, type)
    if not (
        dataclasses.is_dataclass(cls) or hasattr(cls, "_fields") if is_class else callable(cls)
    ):
        raise TypeError(
            f"cls must be a dataclass or a named tuple class, or a function, got {cls!r}"
        )
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a non-empty string, got {name!r}")
    if name.startswith("rr.") and not (is_class and cls.__module__.startswith("jaxrl_recover.")):
        raise ValueError(f'names that start with "rr." are kept for the library, got {name!r}')
    if not isinstance(cls, type):
        FUNCTIONS[name] = cls
        return cls
    taken = CODECS[name].cls if name in CODECS else _REGISTRY.get(name, cls)
    # A notebook cell that is run again defines its class anew, which is no clash.
    if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(f"name {name!r} is already registered, for {taken.__qualname__}")
    _REGISTRY[name] = cls
    return cls


def save(path: str | os.PathLike[str], obj: object) -> None:
    """Write a model, fit, family, plan or result of `solve`, or a container of them, atomically.

    What `load` could not return is refused. A file that is replaced keeps its permissions.

    Examples:
        >>> rr.save("network.safetensors", rr.Network(v=[1, -1], w=[[1, 0], [0, 2]]))
        >>> float(rr.load("network.safetensors")([3, 1]))
        1.0
    """
    target = as_path("path", path).resolve()
    arrays: Arrays = {}
    tree = json.dumps(_encode(obj, arrays, "obj"))
    metadata = {"format": _FORMAT_NAME, "version": str(FORMAT_VERSION), "tree": tree}
    # Beside the tree, the header has a line for each array.
    header = len(json.dumps(tree)) + sum(100 + len(str(array.shape)) for array in arrays.values())
    if header + 1000 > _MAX_HEADER:
        raise ValueError(
            f"cannot save obj: its containers, numbers and strings take {header:,} bytes, and "
            f"the limit is {_MAX_HEADER:,}. Give long lists of numbers as arrays."
        )
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: the folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {path}: it is not a regular file")
    metadata["sha256"] = _digest(tree, arrays)
    _write_atomically(target, safetensors.numpy.save(arrays, metadata))


def to_bytes(obj: object) -> UInt8[np.ndarray, " bytes"]:
    """Return what `save` would write, as an array of bytes that a file or a process can hold."""
    arrays: Arrays = {}
    header = json.dumps({"version": FORMAT_VERSION, "tree": _encode(obj, arrays, "obj")})
    arrays["header"] = np.frombuffer(header.encode(), np.uint8)
    return np.frombuffer(safetensors.numpy.save(arrays), np.uint8)


def from_bytes(data: UInt8[np.ndarray, " bytes"], simulator: object = None) -> Any:
    """Return the object whose bytes `to_bytes` gave."""
    arrays = safetensors.numpy.load(np.asarray(data).tobytes())
    header = json.loads(arrays.pop("header").tobytes())
    return _decode(migrate(header["tree"], arrays, header["version"]), arrays, simulator)


def _write_atomically(target: Path, data: bytes) -> None:
    """Write the file so that, after any crash or power cut, it holds its old contents or `data`."""
    # safetensors' `save_file` neither syncs nor keeps permissions, and the standard library has no
    # atomic write. A checkpoint may be the only copy of hours of work.
    scratch = target.with_name(f".{secrets.token_hex(8)}.tmp")
    # Nobody may open the copy of a private file before it has that file's permissions.
    mode = 0o600 if (existed := target.exists()) else 0o666
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if existed:
                _copy_permissions(target, scratch)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
    # The new name lasts only once the folder is synced, which some systems cannot do.
    with contextlib.suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _copy_permissions(source: Path, copy: Path) -> None:
    """Give the copy the source's mode, group and owner, as far as the system allows."""
    old = source.stat()
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(copy, owner, group)
    with contextlib.suppress(OSError):
        shutil.copystat(source, copy)  # It also copies access lists.


def load(
    path: str | os.PathLike[str],
    *,
    simulator: object = None,
    observe: Callable[..., object] | None = None,
    allowed: Callable[..., object] | None = None,
    limits: Callable[..., object] | None = None,
) -> Any:
    """Read what `save` wrote. No code from the file is run.

    A plan needs its `simulator`. For plans of different simulators in a dict, list or tuple, give
    the simulators in a container of the same form. A result of `solve` needs none, but if its
    simulator had an `observe`, `allowed` or `limits` of your own, give that or the simulator.

    Examples:
        >>> rr.save("family.safetensors", {"family": rr.Polynomial(2)})
        >>> rr.load("family.safetensors")["family"].degree
        2
    """
    if observe is not None or allowed is not None or limits is not None:
        if simulator is not None:
            raise ValueError("give either simulator, or observe, allowed and limits")
        simulator = types.SimpleNamespace(observe=observe, allowed=allowed, limits=limits)
    path = as_path("path", path)
    if not path.is_file():
        raise FileNotFoundError(f"cannot load {path}: there is no such file")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            _check_header(path, metadata)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from None
    if metadata.get("sha256") != _digest(metadata.get("tree", ""), arrays):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    has_float64 = any(array.dtype == np.float64 for array in arrays.values())
    if has_float64 and not jax.config.read("jax_enable_x64"):
        warn(
            f"{path} holds float64, which is loaded as float32. To keep every digit, call "
            'jax.config.update("jax_enable_x64", True) first.'
        )
    tree = migrate(json.loads(metadata["tree"]), arrays, int(metadata["version"]))
    return _decode(tree, arrays, simulator)


def _check_header(path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    """Raise `ValueError` unless this package wrote the file, in a format that it can read."""
    version = metadata.get("version", "")
    if metadata.get("format") != _FORMAT_NAME or not version.isdecimal():
        raise ValueError(f"{path} is a safetensors file, but jaxrl_recover did not write it")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this jaxrl_recover reads up to "
            f"{FORMAT_VERSION}. Upgrade the package."
        )


def _digest(tree: str, arrays: Arrays) -> str:
    """Return the checksum of a file's tree and arrays."""
    digest = hashlib.sha256(tree.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.name}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _field_names(cls: Any) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields)


def plain_fields(value: Any) -> Fields:
    """Return the fields of a dataclass or a named tuple, by name."""
    return {field: getattr(value, field) for field in _field_names(type(value))}


def _encode(value: Any, arrays: Arrays, where: str, depth: int = 0) -> Json:
    """Return the value as JSON, and add its arrays to `arrays`. `where` names it in errors."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"cannot save obj: it holds itself, or is over {_MAX_DEPTH} levels deep")

    def entries(items: Iterable[tuple[Any, object]]) -> dict[str, Json]:
        return {key: _encode(item, arrays, f"{where}.{key}", depth + 1) for key, item in items}

    for name, codec in CODECS.items():
        if codec.cls is type(value):
            return {"class": name, "fields": entries(codec.to_fields(value).items())}
    names = [name for name, cls in _REGISTRY.items() if cls is type(value)]
    if names:
        return {"class": names[-1], "fields": entries(plain_fields(value).items())}
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"cannot save {where}: it is traced. Call save outside jit and vmap")
    if np.ma.is_masked(value):
        raise ValueError(f"cannot save {where}: it has masked entries. Fill them first")
    if isinstance(value, np.generic) and _is_savable(value.dtype):  # Hashable, unlike an array.
        return {"scalar": value.item(), "dtype": value.dtype.name}
    if isinstance(value, jax.Array) and is_key(value):
        bits = _encode(jax.random.key_data(value), arrays, where)
        return {"key": bits, "impl": str(jax.random.key_impl(value))}
    if isinstance(value, jax.Array | np.ndarray) and _is_savable(value.dtype):
        # safetensors scrambles an array that is not in C order, and reads native bytes.
        arrays[str(len(arrays))] = np.array(value, np.dtype(value.dtype.name), order="C")
        return {"array": str(len(arrays) - 1)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (tuple, list):
        return {type(value).__name__: list(entries(enumerate(value)).values())}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": entries(value.items())}
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        raise TypeError(
            f"cannot save {where}, of dtype {value.dtype}. Arrays must hold booleans, integers, "
            "float16, float32 or float64"
        )
    raise TypeError(
        f"cannot save {where}, of type {type(value).__name__}. Models, fits, families, plans "
        "and results of solve can be saved, and your own dataclass or named tuple after "
        "rr.register(cls, name)"
    )


def _is_savable(dtype: object) -> bool:
    """Return whether a file can hold arrays of this type."""
    return (
        isinstance(dtype, np.dtype)
        and dtype.kind in "biuf"
        and dtype.itemsize <= 8
        and dtype.isbuiltin != 2
    )


def _decode(node: Json, arrays: Arrays, simulator: object) -> Any:
    """Rebuild the value that a node of a file's tree describes."""

    def entries(items: dict[Any, Any]) -> dict[Any, Any]:
        return {
            key: _decode(item, arrays, _simulator_for(simulator, key))
            for key, item in items.items()
        }

    match node:
        case {"array": name}:
            return arrays[name] if would_wrap(arrays[name]) else jnp.asarray(arrays[name])
        case {"scalar": value, "dtype": dtype}:
            return np.dtype(dtype).type(value)
        case {"key": bits, "impl": impl}:
            return jax.random.wrap_key_data(_decode(bits, arrays, None), impl=impl)
        case {"tuple": items}:
            return tuple(entries(dict(enumerate(items))).values())
        case {"list": items}:
            return list(entries(dict(enumerate(items))).values())
        case {"dict": items}:
            return entries(items)
        case {"class": name, "fields": fields} if name in CODECS:
            return CODECS[name].from_fields(entries(fields), simulator)
        case {"class": name, "fields": fields}:
            return _rebuild(name, entries(fields))
    return node


def _simulator_for(simulator: object, key: str | int) -> object:
    """Return the part of `simulator` that belongs to one entry of a saved container."""
    if isinstance(simulator, list | tuple):
        # A stack of results holds the list of its policies some fields down.
        return dict(enumerate(simulator)).get(key) if isinstance(key, int) else simulator
    return simulator.get(key) if isinstance(simulator, dict) else simulator


def _defaults(cls: Any) -> Fields:
    """Return the default of each field of a dataclass or a named tuple that has one."""
    if not dataclasses.is_dataclass(cls):
        return dict(cls._field_defaults)
    fields, missing = dataclasses.fields(cls), dataclasses.MISSING
    made = {
        field.name: field.default_factory()
        for field in fields
        if field.default_factory is not missing
    }
    return made | {field.name: field.default for field in fields if field.default is not missing}


def _rebuild(name: str, fields: Fields) -> Any:
    """Return an instance of the class registered under `name`, with defaults for new fields."""
    if name not in _REGISTRY:
        raise ValueError(f"the file holds a {name!r}: call rr.register(cls, {name!r}) first")
    cls: Any = _REGISTRY[name]
    saved, fields = list(fields), _defaults(cls) | fields
    if sorted(fields) != sorted(_field_names(cls)):
        raise ValueError(
            f"the file's {name!r} has fields {saved}, "
            f"but {cls.__qualname__} has {_field_names(cls)}"
        )
    if not dataclasses.is_dataclass(cls):
        return cls._make(fields[field] for field in cls._fields)
    # The constructor's checks would refuse a batch of models, or one that holds NaN.
    instance = object.__new__(cls)  # type: ignore[arg-type]
    for field, value in fields.items():
        object.__setattr__(instance, field, value)
    return instance
