import pytest

from tests.tiny_diffusion import tiny_pipeline


@pytest.fixture(scope="session")
def float_pipeline_folder(tmp_path_factory):
    """Tests share it, so copy it before changing it."""
    tiny_pipeline().save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    return folder
