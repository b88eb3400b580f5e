"""Who works on a sweep's chunks: this process's devices, and the processes of `jax.distributed`."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jaxtyping import Int

from jaxrl_recover._device import Device
from jaxrl_recover._jax import PyTree, for_thread
from jaxrl_recover.inputs import as_path
from jaxrl_recover.storage.checkpoint import on_host
from jaxrl_recover.storage.files import from_bytes, to_bytes


class Workers(NamedTuple):
    """This process's devices, and its place among the processes that share the sweep."""

    devices: list[Device]
    rank: int = 0
    processes: int = 1

    @classmethod
    def of(cls, devices: object) -> "Workers":
        """Check the `devices` argument of `sweep`, and return this process's part of it."""
        if devices is None:
            return cls(jax.local_devices())
        listed: list[Any] = [*devices] if isinstance(devices, Sequence | np.ndarray) else [devices]
        if not listed or not all(isinstance(device, jax.Device) for device in listed):
            raise TypeError(f"devices must list some of jax.devices(), got {devices!r}")
        rank, owners = jax.process_index(), {device.process_index for device in listed}
        own = [device for device in dict.fromkeys(listed) if device.process_index == rank]
        if owners == {rank}:
            return cls(own)
        if len(owners) < jax.process_count():
            raise ValueError(
                "devices must belong to this process, as jax.local_devices() do, or to every "
                f"process, as jax.devices() do; got devices of the processes {sorted(owners)}"
            )
        return cls(own, rank, len(owners))

    def own_file(self, checkpoint: object) -> Path | None:
        """Return this process's checkpoint, which no other writes."""
        path = None if checkpoint is None else as_path("checkpoint", checkpoint)
        return path.with_name(f"{path.name}.{self.rank}") if path and self.rank else path

    def own_share(self, indices: Int[np.ndarray, " all"]) -> Int[np.ndarray, " own"]:
        """Return those of the problems that this process solves."""
        return indices[self.rank :: self.processes]

    def exchange(self, make: Callable[[], PyTree]) -> list[PyTree]:
        """Return what `make` gives in each of the other processes. They all wait here."""
        if self.processes == 1:
            return []
        data = to_bytes(make())
        sizes = process_allgather(np.uint32(len(data)))
        rows = process_allgather(np.pad(data, (0, int(sizes.max()) - len(data))))
        with jax.enable_x64(True):  # What is kept on the host keeps its digits.
            others = np.delete(np.arange(self.processes), self.rank)
            return [on_host(from_bytes(rows[rank, : sizes[rank]])) for rank in others]


def in_chunks(
    task: Callable[[np.ndarray, Device], None],
    indices: Int[np.ndarray, " n"],
    size: int,
    devices: list[Device],
) -> None:
    """Run `task` on each chunk, with one thread for each entry of `devices`, which may repeat.

    A thread takes the next chunk when it is free. After an error or an interrupt, the chunks that
    have begun still end.
    """
    waiting = deque(indices[start : start + size] for start in range(0, len(indices), size))

    def next_chunk() -> np.ndarray | None:
        try:
            return waiting.popleft()
        except IndexError:
            return None

    def work(device: Device, chunk: np.ndarray | None) -> None:
        try:
            while chunk is not None:
                task(chunk, device)
                chunk = next_chunk()
        except BaseException:
            waiting.clear()
            raise

    if len(devices) == 1:
        return work(devices[0], next_chunk())
    if waiting and len(set(devices)) < len(devices):
        task(waiting.popleft(), devices[0])  # It compiles, which two threads would both do.
    with ThreadPoolExecutor(len(devices)) as pool:
        try:
            list(pool.map(for_thread(work), devices, [next_chunk() for _ in devices]))
        finally:
            waiting.clear()
