"""`functools.cached_property`, without the lock that it has in Python 3.11.

That lock is one for all instances. It can deadlock with ours, and a forked child finds it held.
"""

import functools
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or sys.version_info >= (3, 12):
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
