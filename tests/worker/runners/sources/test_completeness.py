"""A model's folder that is missing or half copied is waited for."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from farm.spec.errors import FarmError
from farm_worker.blame import is_lasting
from farm_worker.runners.sources.fetch import fetch
from tests.support import tiny
from tests.support.fetching import failure, fetched, model_config

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    tiny.flux().save_pretrained(str(folder), max_shard_size="30KB")
    assert list(folder.glob("*/*-00002-of-*"))
    return folder


def files_of(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_folder_that_is_absent_or_empty_is_waited_for(tmp_path):
    for source in (tmp_path / "absent", tmp_path / "absent.safetensors", tmp_path):
        error = failure(source)
        assert not is_lasting(error)
        assert "not on this worker" in error.message


@pytest.mark.parametrize("damage", ["missing", "empty", "half"])
def test_a_copy_with_any_one_file_unfinished_is_waited_for(sharded, tmp_path, damage):
    copy = shutil.copytree(sharded, tmp_path / "copy")
    for file in files_of(copy):
        whole = file.read_bytes()
        if damage == "missing":
            file.unlink()
        else:
            file.write_bytes(whole[: len(whole) // 2] if damage == "half" else b"")
        error = failure(copy)
        assert not is_lasting(error), file
        assert "being copied" in error.message, file
        file.write_bytes(whole)
    assert fetched(copy).revision == fetched(sharded).revision


def test_a_missing_component_is_named(folder):
    shutil.rmtree(folder / "vae")
    assert "Its vae has no files" in failure(folder).message


def test_pickled_weights_are_refused_once_nothing_else_is_missing(folder):
    (folder / "transformer" / WEIGHTS).rename(folder / "transformer/diffusion_pytorch_model.bin")
    error = failure(folder)
    assert is_lasting(error)
    assert "safetensors" in error.message
    shutil.rmtree(folder / "vae")
    assert not is_lasting(failure(folder))


def test_a_component_that_the_chosen_class_may_not_take_can_be_absent(folder):
    index = json.loads((folder / "model_index.json").read_text())
    index["image_encoder"] = ["transformers", "CLIPVisionModel"]
    (folder / "model_index.json").write_text(json.dumps(index))
    assert fetched(folder, pipeline="WanPipeline").parts == folder


def test_a_single_file_or_its_configs_may_be_half_copied(sharded, tmp_path):
    file = tmp_path / "lone.safetensors"
    save_file({"to_q.weight": torch.ones(100)}, file)
    assert fetched(file, config=str(sharded)).file == file
    assert not is_lasting(failure(file, config=str(tmp_path / "absent")))
    file.write_bytes(file.read_bytes()[:-1])
    assert not is_lasting(failure(file, config=str(sharded)))


def test_an_upload_that_lacks_a_file_will_not_mend(folder):
    (folder / "vae" / WEIGHTS).unlink()
    with pytest.raises(FarmError, match="Upload it again") as raised:
        fetch(model_config("upload:" + "0" * 64), folder, print)
    assert is_lasting(raised.value)
