import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    started = Ranks()
    yield started
    started.stop()


@pytest.fixture
def on_ranks(ranks, tmp_path):
    return lambda function, *args: ranks.run(function, tmp_path, *args)
