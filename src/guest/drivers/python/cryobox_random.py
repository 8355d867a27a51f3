"""Reseeds the generators that the code has not seeded, in a copy of a snapshot or template.

No library records whether it was given a seed, so each is watched from the time of its import.
"""

from __future__ import annotations

import collections
import functools
import gc
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

# By id: random.Random objects, and numpy.random itself for its global state.
UNSEEDED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# Libraries save the state, set a seed for a while, and put the state back.
UNSEEDED_STATES: collections.deque[int] = collections.deque(maxlen=64)
# The seed that torch chose, or that we gave it.
TORCH_SEEDS: list[int] = []


class Entropy(int):
    """A seed that numpy took from the system. Its generators keep it, and so can be recognised."""

    made = False

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)

    def __deepcopy__(self, _memo: object) -> Entropy:
        return self


def mark(generator: Any, unseeded: bool) -> None:
    if unseeded:
        UNSEEDED[id(generator)] = generator
    else:
        UNSEEDED.pop(id(generator), None)


def fingerprint(state: Any) -> int:
    """Of the words of a Mersenne Twister, in any of the forms that its state takes."""
    return hash(tuple(state["state"].get("key", ()) if isinstance(state, dict) else state[1]))


def watch(owner: Any, get_state: str, set_state: str) -> None:
    """Wraps the methods of a class, or the functions of a module."""

    def after(name: str, then: Callable[[Any, Any, Any], None]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            generator, *given = args if isinstance(owner, type) else (owner, *args)
            then(generator, given[0] if given else next(iter(kwargs.values()), None), result)
            return result

        if not isinstance(owner, type):
            # For pickle, which finds a function by these.
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        setattr(owner, name, wrapper)

    def saved(generator: Any, _given: Any, state: Any) -> None:
        if id(generator) in UNSEEDED:
            UNSEEDED_STATES.append(fingerprint(state))

    after("seed", lambda generator, seed, _: mark(generator, seed is None))
    after(get_state, saved)
    after(set_state, lambda it, state, _: mark(it, fingerprint(state) in UNSEEDED_STATES))


def adapt_random(module: Any) -> None:
    watch(module.Random, "getstate", "setstate")
    for name in ("seed", "getstate", "setstate"):
        setattr(module, name, getattr(module._inst, name))
    mark(module._inst, True)


def adapt_numpy(module: Any) -> None:
    watch(module, "get_state", "set_state")
    mark(module, True)
    randbits = module.bit_generator.randbits

    def entropy(bits: int) -> Entropy:
        Entropy.made = True
        return Entropy(randbits(bits))

    module.bit_generator.randbits = entropy


def adapt_torch(module: Any) -> None:
    TORCH_SEEDS[:] = [module.initial_seed()]


ADAPTERS = {"random": adapt_random, "numpy.random": adapt_numpy, "torch": adapt_torch}


def reseed(seed: int) -> None:
    """The new states follow from the seed and the old ones, so a rollback repeats them."""
    numpy: Any = sys.modules.get("numpy.random")
    for generator in list(UNSEEDED.values()):
        if generator is numpy:
            numpy.seed([*divmod(seed, 1 << 32), *numpy.randint(1 << 31, size=4)])
        else:
            generator.seed(seed << 64 | generator.getrandbits(64))
        mark(generator, True)
    if numpy and Entropy.made:
        reseed_numpy_objects(numpy, seed)
    torch = sys.modules.get("torch")
    if torch and TORCH_SEEDS and TORCH_SEEDS[0] == torch.initial_seed():
        TORCH_SEEDS[0] ^= seed
        torch.default_generator.manual_seed(TORCH_SEEDS[0])
    if "_ssl" in sys.modules:
        sys.modules["_ssl"].RAND_add(os.urandom(32), 32)


def reseed_numpy_objects(numpy: Any, seed: int) -> None:
    """They take no weak references, so the heap is searched for them."""
    kinds = (numpy.SeedSequence, numpy.BitGenerator, numpy.RandomState)
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    sequences, generators, legacy = ([it for it in found if isinstance(it, k)] for k in kinds)

    def restarted(generator: Any) -> Any:
        return type(generator)(generator._seed_seq).state

    def is_unseeded(generator: Any) -> bool:
        # Another increment means that the code has assigned a state of its own.
        return isinstance(getattr(generator._seed_seq, "entropy", None), Entropy) and (
            generator.state["state"].get("inc") == restarted(generator)["state"].get("inc")
        )

    unseeded = {id(each): each for each in generators if is_unseeded(each)}
    for sequence in sequences:
        if isinstance(sequence.entropy, Entropy):
            sequence.__init__(**{**sequence.state, "entropy": Entropy(sequence.entropy ^ seed)})
    for generator in unseeded.values():
        generator.state = restarted(generator)
    for each in legacy:
        if id(each._bit_generator) in unseeded:
            each.set_state({**each.get_state(legacy=False), "has_gauss": 0})
