"""Seeds the global random number generators for a while, and then restores them.

An environment's subprocess runs this too, so PyTorch is used only where it has been imported.
"""

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
# Two threads that seeded the generators at once would draw from each other's seeds.
_LOCK = threading.RLock()
# An environment that has not drawn from a generator after this many calls is taken not to use it.
_TRIAL_CALLS = 32


class _GlobalGenerator(NamedTuple):
    """The functions that save, restore and seed one library's global random number generator.

    `get` returns the state that `put` takes. `position` turns that state into a value which changes
    whenever a number is drawn.
    """

    get: Callable[[], Any]
    put: Callable[[Any], object]
    seed: Callable[[int], object]
    position: Callable[[Any], object]


def _global_generators() -> list[_GlobalGenerator]:
    """Return the global generators of NumPy and Python, and PyTorch's if it has been imported."""
    numpy: Any = np.random
    found = [
        # Swapping NumPy's generator takes a hundredth of the time of setting its state.
        _GlobalGenerator(
            numpy.get_bit_generator,
            numpy.set_bit_generator,
            lambda seed: numpy.set_bit_generator(np.random.MT19937(seed)),
            lambda bits: [np.asarray(part).tobytes() for part in bits.state["state"].values()],
        ),
        _GlobalGenerator(random.getstate, random.setstate, random.seed, hash),
    ]
    if torch := sys.modules.get("torch"):
        cpu = torch.default_generator
        found.append(
            _GlobalGenerator(
                cpu.get_state, cpu.set_state, cpu.manual_seed, lambda s: bytes(s.numpy())
            )
        )
    return found


@contextlib.contextmanager
def seeded_torch(seed: int, device: "torch.device | None" = None) -> Iterator[None]:
    """Seed PyTorch's generators for the CPU and for `device`, and restore them afterwards."""
    import torch

    devices = [device] if device and device.type != "cpu" else []
    with _LOCK, torch.random.fork_rng(devices, device_type=device.type if device else "cpu"):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.get_device_module(device).manual_seed(seed)
        yield


@contextlib.contextmanager
def seeded_globals(seed: int, device: "torch.device | None" = None) -> Iterator[None]:
    """Seed the global generators of PyTorch, NumPy and Python, and restore them afterwards.

    A user's code may draw from any of them.
    """
    with seeded_torch(seed, device):
        numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def reseed_after_fork(seed: int) -> None:
    """Reseed the global generators and replace their lock, in a new worker process.

    A forked process starts with its siblings' states, and perhaps with the lock taken.
    """
    global _LOCK
    _LOCK = threading.RLock()
    for generator in _global_generators():
        generator.seed(seed)


class IsolatedGenerators:
    """Gives one environment its own states of the global random number generators.

    The states are swapped in around its calls, so it draws the same numbers wherever it runs, and
    whatever runs beside it. Swapping costs more than a step of CartPole, and so stops for the
    generators that the first calls leave alone.
    """

    def __init__(self, seed: int = 0) -> None:
        self._swapped, self._drawn_from = _global_generators(), set[_GlobalGenerator]()
        self._calls = 0
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        """Seed this environment's own copy of the global random state, from its next call on."""
        self.seed, self._states = seed, dict[_GlobalGenerator, Any]()
        # The starting position of each generator that the environment has not yet drawn from.
        self._starts: dict[_GlobalGenerator, object] = {}

    def next_seed(self) -> int:
        """Return a seed for the next episode, by one step of a linear congruential generator."""
        return (1664525 * self.seed + 1013904223) % 2**32

    @property
    def are_needed(self) -> bool:
        """Whether the environment still has its own state of a global random number generator."""
        return bool(self._swapped)

    @property
    def have_drawn(self) -> bool:
        """Whether the environment has used a global random number generator, such as NumPy's."""
        return bool(self._drawn_from)

    def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call `function` with the environment's own global random state swapped in.

        Return its result. The caller's random state is restored afterwards.
        """
        if not self._swapped:
            return function(*args, **kwargs)
        with _LOCK:
            outer = [(generator, generator.get()) for generator in self._swapped]
            try:
                for generator in self._swapped:
                    if generator in self._states:
                        generator.put(self._states[generator])
                    else:
                        generator.seed(self.seed)
                unused = [one for one in self._swapped if one not in self._drawn_from]
                if not self._starts:
                    self._starts = {one: one.position(one.get()) for one in unused}
                result = function(*args, **kwargs)
                self._states = {one: one.get() for one in self._swapped}
            finally:
                for generator, state in outer:
                    generator.put(state)
        self._drawn_from |= {
            one for one in unused if one.position(self._states[one]) != self._starts[one]
        }
        self._calls += 1
        if self._calls == _TRIAL_CALLS:
            self._swapped = [one for one in self._swapped if one in self._drawn_from]
        return result
