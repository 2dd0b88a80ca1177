import pytest


@pytest.fixture(params=["kernels", "formula"])
def form(request):
    """Gives either side of a built-in layer."""
    return lambda layer: layer if request.param == "kernels" else layer.independent_reference()
