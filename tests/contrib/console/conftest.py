import pytest

from .desk import Desk


@pytest.fixture
def desk():
    return Desk()
