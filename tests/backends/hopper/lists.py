"""A look at the work lists that the Hopper backend makes."""

import contextlib
from unittest import mock

from varattn.backends.hopper.work_lists import WorkLists


@contextlib.contextmanager
def recorded_lists():
    """Gives the latest lists, of queries and of keys. Row 0 is (drawn, busy), and each later row
    is a tile's number and its sequence."""
    latest, make = [], WorkLists._make

    def recording(*arguments):
        lists = make(*arguments)
        latest[:] = (words.view(-1, 2) for words in lists)
        return lists

    with mock.patch.object(WorkLists, "_make", recording):
        yield latest
