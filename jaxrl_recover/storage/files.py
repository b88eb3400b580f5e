"""Saving and loading, as safetensors with a format version. docs/saving.md gives the format."""

import dataclasses
import hashlib
import json
import os
import secrets
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxrl_recover.inputs import as_path, would_wrap

FORMAT_VERSION = 2
_FORMAT_NAME = "jaxrl_recover"
_Class = TypeVar("_Class", bound=type)
_REGISTRY: dict[str, type] = {}
Arrays = dict[str, np.ndarray]
Json: TypeAlias = Any


class Codec(NamedTuple):
    """For a class that holds a simulator, which is code and so is given again to `load`."""

    cls: type
    to_fields: Callable[[Any], dict[str, Any]]
    from_fields: Callable[[dict[str, Any], object], object]


CODECS: dict[str, Codec] = {}


def register(cls: _Class, name: str) -> _Class:
    """Let instances of a dataclass or named tuple be saved, under a name that never changes.

    Its fields may hold arrays, numbers, strings, None, tuples, lists, dicts with string keys,
    and other registered classes. Register it again before loading. A field that it gains later
    needs a default, which older files then get.
    """
    if not isinstance(cls, type) or not (dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")):
        raise TypeError(f"cls must be a dataclass or a named tuple class, got {cls!r}")
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a non-empty string, got {name!r}")
    if name.startswith("rr.") and not cls.__module__.startswith("jaxrl_recover."):
        raise ValueError(f'names that start with "rr." are kept for the library, got {name!r}')
    taken = CODECS[name].cls if name in CODECS else _REGISTRY.get(name, cls)
    # A notebook cell that is run again defines its class anew, which is no clash.
    if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(f"name {name!r} is already registered, for {taken.__qualname__}")
    _REGISTRY[name] = cls
    return cls


def save(path: str | os.PathLike[str], obj: object) -> None:
    """Write a model, fit, family or plan, or a container of them, atomically."""
    target = as_path("path", path).resolve()
    arrays: Arrays = {}
    tree = json.dumps(_encode(obj, arrays, "obj"))
    metadata = {"format": _FORMAT_NAME, "version": str(FORMAT_VERSION), "tree": tree}
    data = safetensors.numpy.save(arrays, {**metadata, "sha256": _digest(tree, arrays)})
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: the folder {target.parent} does not exist")
    scratch = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with scratch.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], *, simulator: object = None) -> Any:
    """Read what `save` wrote. No code from the file is run.

    A plan needs its `simulator`. For plans of different simulators in a dict, list or tuple, give
    the simulators in a container of the same form.
    """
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
    if not jax.config.read("jax_enable_x64") and any(
        a.dtype == np.float64 for a in arrays.values()
    ):
        warnings.warn(
            f"{path} holds float64, which is loaded as float32. To keep every digit, call "
            'jax.config.update("jax_enable_x64", True) first.',
            stacklevel=2,
        )
    return _decode(json.loads(metadata["tree"]), arrays, simulator)


def _check_header(path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    version = metadata.get("version", "")
    if metadata.get("format") != _FORMAT_NAME or not version.isdecimal():
        raise ValueError(f"{path} is a safetensors file, but jaxrl_recover did not write it")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this jaxrl_recover reads up to "
            f"{FORMAT_VERSION}. Upgrade the package."
        )


def _digest(tree: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(tree.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.name}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _field_names(cls: Any) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields)


def _encode(value: Any, arrays: Arrays, where: str) -> Json:
    """`value` as JSON, with its arrays moved to `arrays`."""

    def entries(items: Iterable[tuple[Any, object]]) -> dict[str, Json]:
        return {key: _encode(item, arrays, f"{where}.{key}") for key, item in items}

    for name, codec in CODECS.items():
        if codec.cls is type(value):
            return {"class": name, "fields": entries(codec.to_fields(value).items())}
    names = [name for name, cls in _REGISTRY.items() if cls is type(value)]
    if names:
        fields = entries((field, getattr(value, field)) for field in _field_names(type(value)))
        return {"class": names[-1], "fields": fields}
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"cannot save {where}: it is traced. Call save outside jit and vmap")
    if isinstance(value, np.generic) and _is_plain(value.dtype):  # Hashable, unlike an array.
        return {"scalar": value.item(), "dtype": value.dtype.name}
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        bits = _encode(jax.random.key_data(value), arrays, where)
        return {"key": bits, "impl": str(jax.random.key_impl(value))}
    if isinstance(value, jax.Array | np.ndarray) and _is_plain(value.dtype):
        # safetensors scrambles an array that is not in C order.
        arrays[str(len(arrays))] = np.array(value, order="C")
        return {"array": str(len(arrays) - 1)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (tuple, list):
        return {type(value).__name__: list(entries(enumerate(value)).values())}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": entries(value.items())}
    raise TypeError(
        f"cannot save {where}, of type {type(value).__name__}. Models, fits, families and "
        "plans can be saved, and your own dataclass or named tuple after rr.register(cls, name)"
    )


def _is_plain(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _decode(node: Json, arrays: Arrays, simulator: object) -> Any:
    def entries(items: dict[Any, Any]) -> dict[Any, Any]:
        return {key: _decode(item, arrays, _share(simulator, key)) for key, item in items.items()}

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


def _share(simulator: object, key: str | int) -> object:
    """The part of `simulator` that belongs to one entry of a container."""
    if isinstance(simulator, list | tuple):
        simulator = dict(enumerate(simulator))
    return simulator.get(key) if isinstance(simulator, dict) else simulator


def _defaults(cls: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(cls):
        return dict(cls._field_defaults)
    fields, missing = dataclasses.fields(cls), dataclasses.MISSING
    made = {it.name: it.default_factory() for it in fields if it.default_factory is not missing}
    return made | {it.name: it.default for it in fields if it.default is not missing}


def _rebuild(name: str, fields: dict[str, Any]) -> Any:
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
        return cls(**fields)
    # The constructor's checks would refuse a batch of models, or one that holds NaN.
    instance = object.__new__(cls)  # type: ignore[arg-type]
    for field, value in fields.items():
        object.__setattr__(instance, field, value)
    return instance
