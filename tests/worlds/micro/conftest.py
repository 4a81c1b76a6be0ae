import pytest

import inference


@pytest.fixture(scope="session")
def micro():
    return inference.load("model=micro", "progress=false", "device=cpu")
