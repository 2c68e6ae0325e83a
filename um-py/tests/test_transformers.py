import os

import pytest
from conftest import ON_GPU

import um

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

DEVICE = "cuda" if ON_GPU else "cpu"


def half_of(model):
    return sum(weight.nbytes for weight in model.parameters()) // 2


def generated(model):
    prompt = torch.arange(1, 9, device=DEVICE)[None]
    out = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=3,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(out.logits)


@pytest.mark.skipif(ON_GPU, reason="it is about the simulator")
def test_distilgpt2_at_half_its_size_gives_the_plain_logits():
    from huggingface_hub import hf_hub_download

    name = "distilbert/distilgpt2"
    try:
        file = hf_hub_download(name, "model.safetensors")
    except OSError as why:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {name}: {why}")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    # As loaded, the weights lie unaligned in the mapped file, and CPU kernels then round otherwise.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    with um.torch.empty_weights():
        empty = transformers.AutoModelForCausalLM.from_config(model.config).eval()
    expected, budget = generated(model), half_of(model)
    for each in (um.torch.offload(model, budget), um.torch.offload(empty, budget, files=file)):
        assert torch.equal(generated(each), expected)
        stats = um.torch.manager_of(each).stats()
        assert stats.evictions > 0 and stats.peak_resident_bytes <= budget


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_a_model_generates_saves_and_loads_from_its_shards(family, tmp_path):
    width = 512 if ON_GPU else 64
    config = getattr(transformers, f"{family}Config")(
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=500,
    )
    build = transformers.AutoModelForCausalLM.from_config
    model = build(config, dtype=torch.bfloat16).eval().to(DEVICE)
    expected, budget = generated(model), half_of(model)
    assert torch.equal(generated(um.torch.offload(model, budget)), expected)

    model.save_pretrained(tmp_path, max_shard_size=budget // 2, save_original_format=False)
    with torch.device("meta"), pytest.raises(um.InvalidInputError, match="empty_weights"):
        um.torch.offload(build(config), budget, files=tmp_path)
    with um.torch.empty_weights():
        empty = build(config, dtype=torch.bfloat16).eval()
    assert torch.equal(generated(um.torch.offload(empty, budget, files=tmp_path)), expected)
