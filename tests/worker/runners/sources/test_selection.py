"""Which of a repository's files are downloaded."""

import shutil

import pytest
from diffusers import WanTransformer3DModel

from tests.support.fetching import fetched

pytestmark = pytest.mark.slow


def test_neither_a_second_cut_of_the_same_weights_nor_a_part_left_out_is_downloaded(hub, folder, tmp_path):
    transformer = WanTransformer3DModel.from_pretrained(folder / "transformer")
    transformer.save_pretrained(tmp_path / "stale", max_shard_size="1MB")
    transformer.save_pretrained(tmp_path / "current", max_shard_size="8MB")
    for cut in ("stale", "current"):
        shutil.copytree(tmp_path / cut, folder / "transformer", dirs_exist_ok=True)
    hub.push("owner/model", folder)

    parts = fetched("owner/model", left_out=["text_encoder"]).parts
    downloaded = {file.name for file in (parts / "transformer").iterdir()}
    assert downloaded == {file.name for file in (tmp_path / "current").iterdir()}
    assert not (parts / "text_encoder").exists()
