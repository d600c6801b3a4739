"""A full disk that needs no mount and no mock."""

import resource
from contextlib import contextmanager


@contextmanager
def room_for(size):
    """Within this, the system lets no file of this process or its children grow past `size`."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
