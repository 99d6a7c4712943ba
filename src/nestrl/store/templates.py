"""nestrl's own Jinja templates, in which a missing variable is an error."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2


@functools.cache
def load_template(path: Path, **filters: Callable[[Any], str]) -> jinja2.Template:
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(path.parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters |= filters
    return jinja.get_template(path.name)
