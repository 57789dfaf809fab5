import os

import pytest

from spark_hist_boost.folders import private_folder


def test_a_folder_that_others_can_use_is_refused(tmp_path):
    assert private_folder(tmp_path / "mine").stat().st_mode & 0o777 == 0o700
    os.chmod(tmp_path / "mine", 0o777)
    with pytest.raises(PermissionError, match="0700"):
        private_folder(tmp_path / "mine")
