import gzip

import pytest

from meshfit.errors import MeshfitError
from meshfit.files import read_up_to


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz"])
def test_a_file_is_read_up_to_its_limit(tmp_path, name):
    content = b"0" * 5_000_000
    (path := tmp_path / name).write_bytes(gzip.compress(content) if "gz" in name else content)
    assert read_up_to(path, len(content), "Too large.") == content.decode()
    with pytest.raises(MeshfitError, match="Too large"):
        read_up_to(path, len(content) - 1, "Too large.")
