import pytest

from tests.isas import VECTOR_ISAS, using_isa


@pytest.fixture(params=["scalar", *VECTOR_ISAS])
def isa(request):
    with using_isa(request.param):
        yield
