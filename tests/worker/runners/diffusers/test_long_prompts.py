"""The end of a long prompt is never dropped silently."""

import numpy as np
import pytest
import torch
import transformers

from farm.spec.errors import InvalidRequest
from farm_worker.runners.diffusers import long_prompts
from tests.support import clips, tiny

pytestmark = pytest.mark.slow

JOB = {"num_inference_steps": 2, "width": 32, "height": 32, "seed": 0}
CHUNK = 15
"""The words that a tiny CLIP reads, beside its end token."""


def words(count, last="circle"):
    return " ".join(["red"] * (count - 1) + [last])


def refusal(take):
    error = take.finish()
    assert isinstance(error, InvalidRequest)
    assert take.task.computed == 0
    return error.message


@pytest.mark.parametrize("build", [tiny.stable_diffusion, tiny.sdxl])
def test_clip_reads_a_long_prompt_in_chunks(harness_of, build):
    harness, folder = harness_of(build)
    chunks = [words(CHUNK), "blue square"]
    stock = clips.pipeline(str(folder))
    with torch.no_grad():
        first, second, negative = (
            stock.encode_prompt(text, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=False)
            for text in [*chunks, "green"]
        )
    embeddings = {
        "prompt_embeds": torch.cat([first[0], second[0]], 1),
        "negative_prompt_embeds": negative[0].repeat(1, 2, 1),
    }
    if build is tiny.sdxl:
        embeddings |= {
            "pooled_prompt_embeds": first[2],
            "negative_pooled_prompt_embeds": negative[2],
        }
    wanted = clips.plain(folder, **JOB, prompt=None, **embeddings)

    job = JOB | {"negative_prompt": "green", "quality": "exact"}
    found = harness.render(**job, prompt=" ".join(chunks))
    assert np.abs(found.astype(int) - wanted).max() <= 1
    cut = harness.render(**job, prompt=chunks[0])
    assert np.array_equal(cut, clips.plain(folder, **JOB, prompt=chunks[0], negative_prompt="green"))
    assert np.abs(found.astype(int) - cut).mean() > 20 * np.abs(found.astype(int) - wanted).mean()


def test_clip_reads_a_long_negative_prompt_and_refuses_one_beyond_all_its_chunks(harness_of):
    harness, _ = harness_of(tiny.stable_diffusion)
    job = JOB | {"prompt": words(7 * CHUNK)}
    endings = [harness.render(**job, negative_prompt=words(4 * CHUNK + 1, last)) for last in ("up", "square")]
    assert not np.array_equal(*endings)
    limit = long_prompts.MOST_CHUNKS * CHUNK
    assert harness.start(**JOB, prompt=words(limit)).finish() is None
    assert f"{limit + 1} tokens, and this model reads {limit}" in refusal(harness.start(**JOB, prompt=words(limit + 1)))


def test_each_chunk_of_a_real_clip_tokenizer_has_its_own_start_and_end():
    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2, "b</w>": 3}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=5)
    tokenizer.unwatched = tokenizer
    ids = long_prompts._tokenize_in_chunks(tokenizer, ["a a a b", "b"], chunks=2).input_ids
    assert ids.tolist() == [[0, 2, 2, 2, 1, 0, 3, 1, 1, 1], [0, 3, 1, 1, 1, 0, 3, 1, 1, 1]]


@pytest.mark.parametrize(
    ("build", "limit"),
    [(tiny.flux, 39), (tiny.sd3, 39), (tiny.z_image, 39), (tiny.qwen_image, 40), (tiny.wan, 39)],
)
def test_another_encoder_takes_a_prompt_up_to_its_limit_and_refuses_a_longer(harness_of, build, limit):
    harness, _ = harness_of(build)
    job = JOB | {"params": {"max_sequence_length": 40}}
    if harness.card.motion:
        job["num_frames"] = 5
    assert harness.start(**job, prompt=words(limit)).finish() is None
    message = refusal(harness.start(**job, prompt=words(limit + 1)))
    assert message.startswith(f"prompt: It has {limit + 1} tokens, and this model reads {limit}.")


def test_a_later_scene_and_a_negative_prompt_are_refused_before_the_first_call(demo):
    scenes = [{"prompt": "red", "seconds": 2}, {"prompt": words(600), "seconds": 2}]
    assert refusal(demo.start(scenes=scenes)).startswith("scenes.1.prompt: It has 600 tokens, and this model reads 511")
    assert refusal(demo.start(prompt="red", negative_prompt=words(600))).startswith("negative_prompt")


def test_a_models_own_default_is_never_refused(harness_of):
    harness, _ = harness_of(tiny.wan, defaults={"negative_prompt": words(600)})
    assert harness.start(**JOB, prompt="blue", num_frames=5).finish() is None
