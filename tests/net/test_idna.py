import pytest

from crewai_py import ConfigError
from crewai_py.search import Wikipedia


@pytest.mark.parametrize("host", ["faß.example", "βόλος.example"])
def test_a_name_that_idna_2003_turns_into_another_is_refused(host):
    with pytest.raises(ConfigError, match="xn--"):
        Wikipedia(base_url=f"https://{host}")
