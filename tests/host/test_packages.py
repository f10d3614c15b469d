"""The table of optional packages agrees with the installed libraries."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from farm.host import packages


@pytest.mark.slow
@pytest.mark.skipif(bool(find_spec("torchvision")), reason="with torchvision, no class shows that it needs it")
def test_torchvision_is_asked_for_by_exactly_the_processors_that_need_it():
    import diffusers
    import transformers

    sources = Path(diffusers.__file__).parent.glob("pipelines/*/pipeline_*.py")
    named = {name for path in sources for name in re.findall(r"\b[A-Z]\w+Processor\b", path.read_text())}
    combined = {name for name in named & set(dir(transformers)) if not re.search("Image|Auto|Logits", name)}
    assert {"Qwen2VLProcessor", "PixtralProcessor", "CLIPProcessor"} <= combined
    for name in combined:
        processor = getattr(transformers, name)
        needs_it = "is_dummy" in dir(type(processor)) or "video_processor" in processor.get_attributes()
        assert bool(packages.find_missing([name])) == needs_it, name
