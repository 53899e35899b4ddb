"""`functools.cached_property` without a lock, where threads that race all get the first value.

Python 3.11's lock is one for all instances. It can deadlock with ours, and a forked child finds it
held. In later versions each thread gets a value of its own, and so would fill a cache of its own.
"""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))


class LeanPickle:
    """Leaves out of its pickles the cached properties that are large or cannot be pickled."""

    _not_pickled: tuple[str, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._not_pickled}


__all__ = ["LeanPickle", "cached_property"]
