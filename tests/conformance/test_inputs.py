"""Inputs and outputs that are trees, or do not have the batch first, under every method."""

from dataclasses import dataclass

import pytest
import torch
from PIL import Image
from torch import nn
from zoo import (
    ALL,
    CLASSES,
    KEEP_THE_MODEL,
    REMEMBER_ONLY_IMAGES,
    SOME,
    Wrapped,
    changed,
    convnet,
    eager,
    images,
    play,
    stream,
    weights,
)

import tipi

every_method = pytest.mark.parametrize("method", ALL)


class Unpacking(Wrapped):
    """A model whose input is `change(*arguments)`."""

    def forward(self, *args, **kwargs):
        return self.model(self.change(*args, **kwargs))


@dataclass
class Frames:
    pixels: torch.Tensor
    camera: str


class Subclass(torch.Tensor):
    pass


PACKINGS = {
    "list of images": (list, torch.stack),
    "tuple of images": (tuple, torch.stack),
    "list of one batch": (lambda x: [x], lambda xs: xs[0]),
    "list of pathways": (lambda x: [x, x[:, :1] * 0], lambda xs: xs[0] + xs[1]),
    "dictionary": (lambda x: {"id": torch.arange(len(x)), "image": x}, lambda d: d["image"]),
    "nested": (lambda x: {"views": {"front": x}, "name": "a"}, lambda d: d["views"]["front"]),
    "dataclass": (lambda x: Frames(x, "door"), lambda frames: frames.pixels),
    "subclass": (lambda x: x.as_subclass(Subclass), lambda x: x),
}


@pytest.mark.parametrize("method", SOME)
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_packed_batch_teaches_what_the_tensor_does(method, packing):
    pack, unpack = PACKINGS[packing]
    adapter, plain = eager(Unpacking(unpack), method), eager(Wrapped(lambda z: z), method)
    if method in REMEMBER_ONLY_IMAGES and packing in ("list of pathways", "dictionary"):
        with pytest.raises(tipi.TipiError, match=f"^{method} needs images alone"):
            adapter(pack(images()))
        return
    batches = [*stream(), images(2), images(3), images(1)]
    batches[1][2] = torch.nan
    for x in batches:
        answer = adapter(pack(x)).as_subclass(torch.Tensor)
        torch.testing.assert_close(answer, plain(x), equal_nan=True, atol=1e-4, rtol=1e-4)


@every_method
def test_a_list_of_images_of_different_sizes(method):
    def resized(xs):
        return torch.cat([nn.functional.interpolate(x[None], size=8) for x in xs])

    model = Unpacking(resized)
    adapter, batch = eager(model, method), [images(1, 8 + n, seed=n)[0] for n in range(6)]
    fresh = weights(adapter)
    if method in ("source", "tipi-stream"):
        torch.testing.assert_close(adapter.predict(batch), model(batch))
    assert play(adapter, [batch] * 3).shape == (18, CLASSES)
    assert changed(adapter, fresh) or method in KEEP_THE_MODEL


@pytest.mark.parametrize("method", [name for name in ALL if name not in REMEMBER_ONLY_IMAGES])
def test_a_list_with_an_entry_for_each_sample_loses_the_rows_that_are_left_out(method):
    def scaled(x, scales):
        return x * x.new_tensor(scales).view(-1, 1, 1, 1)

    adapter, scales = eager(Unpacking(scaled), method), [1.0, 2.0, 4.0, 0.5] * 2
    twin, x, good = adapter.fork(), images(), torch.arange(8) != 1
    x[1] = torch.nan
    expected = twin(x[good], scales[:1] + scales[2:])
    torch.testing.assert_close(adapter(x, scales)[good], expected)


@every_method
def test_time_first_logits_keep_their_shape(method):
    model = Wrapped(lambda z: torch.stack([z, 2 * z, -z]))
    first, second = eager(model, method), eager(Wrapped(lambda z: z.transpose(0, 1), model), method)
    for x in (images(8), images(3), images(2), images(1), images(0), images(CLASSES)):
        try:
            expected = second(x)
        except tipi.TipiError:
            with pytest.raises(tipi.TipiError, match="needs class logits"):
                first(x)
            return
        torch.testing.assert_close(first(x), expected.transpose(0, 1), atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def clip():
    from transformers import CLIPConfig, CLIPModel

    torch.manual_seed(0)
    sizes = dict.fromkeys(("hidden_size", "intermediate_size"), 8)
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 2}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    return CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)).eval()


@pytest.mark.parametrize("method", ["tipi-stream", "tipi", "tent", "roid"])
@pytest.mark.parametrize("prompts", [2, 3, 4])
def test_clip_with_as_many_prompts_as_images(clip, method, prompts):
    tokens = torch.arange(3, 3 + 4 * prompts).view(prompts, 4)
    text = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    adapter = eager(clip, method)
    fresh = weights(adapter)
    for seed, samples in enumerate([prompts, 1, 2, 3, 4, 5, 24]):
        output = adapter(**text, pixel_values=images(samples, seed=seed))
        assert output.logits_per_image.shape == (samples, prompts)
        assert output.logits_per_text.shape == (prompts, samples)
    x = images(prompts)
    x[1] = torch.nan
    output = adapter(**text, pixel_values=x)
    assert output.text_embeds.isfinite().all()
    assert output.logits_per_image.isnan().any(1).tolist() == [n == 1 for n in range(prompts)]
    assert changed(adapter, fresh)


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
def test_a_transformers_pipeline_runs_on_the_adapter(problem_type):
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3, problem_type=problem_type
    )
    pipe = transformers.pipeline(
        "image-classification",
        transformers.ResNetForImageClassification(config),
        image_processor=transformers.ViTImageProcessor(size={"height": 16, "width": 16}),
        device="cpu",
    )
    pixels = (images(12, 16).sigmoid() * 255).byte().permute(0, 2, 3, 1).numpy()
    photos = list(map(Image.fromarray, pixels))
    pipe.model.eval()
    own = pipe(photos, batch_size=4)
    with pytest.raises(tipi.TipiError, match=r"pipe.model = tipi.adapt\(pipe.model\)"):
        tipi.adapt(pipe)

    pipe.model = adapter = tipi.adapt(pipe.model)
    for ours, theirs in zip(pipe(photos, batch_size=4), own, strict=True):
        assert ours == [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in theirs]
    assert adapter.status().samples == 12
    output = adapter.predict(pixel_values=images(2, 16))
    expected = output.logits.sigmoid() if problem_type else output.logits.softmax(1)
    torch.testing.assert_close(adapter.probabilities(output), expected)


def test_a_normalization_is_never_float64_on_its_device():
    class NoDoubles(torch.overrides.TorchFunctionMode):
        """Apple's GPUs have none."""

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            assert not (isinstance(result, Subclass) and result.dtype == torch.float64)
            return result

    mean, std = (torch.full((3,), value).as_subclass(Subclass) for value in (0.5, 0.25))
    with NoDoubles():
        adapter = eager(convnet(), "tipi", normalization=(mean, std))
        assert adapter(images().as_subclass(Subclass)).isfinite().all()
