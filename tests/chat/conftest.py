import pytest

from sennit.text import Tokenizer
from tests.support.tokenizer import write_tokenizer


@pytest.fixture(scope="session")
def tokenizer_for(tmp_path_factory):
    """The tiny tokenizer, with the template that is given."""
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return lambda source: Tokenizer.load(folder, source)
