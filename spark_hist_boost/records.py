"""Dataclasses that travel between processes without what they have cached."""

from dataclasses import fields
from typing import Any, cast


class Uncached:
    """A dataclass whose pickle holds only its fields. Its cached properties are computed anew."""

    def __getstate__(self) -> dict[str, Any]:
        return {member.name: getattr(self, member.name) for member in fields(cast(Any, self))}
