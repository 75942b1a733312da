from contextlib import contextmanager

import pytest

from sennit import SennitError


@contextmanager
def refused(cause):
    """Expects one of Sennit's own `ValueError`s, of one line that matches `cause`."""
    with pytest.raises(SennitError, match=cause) as caught:
        yield
    assert isinstance(caught.value, ValueError)
    assert "\n" not in str(caught.value)
