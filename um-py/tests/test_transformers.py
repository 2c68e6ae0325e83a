"""Loading transformers' models, by `from_pretrained` and by `files=`."""

import os
import shutil
import weakref

import pytest
from conftest import ON_GPU

import um

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

DEVICE = "cuda" if ON_GPU else "cpu"
WIDTH = 512 if ON_GPU else 128
IDS = torch.arange(1, 9, device=DEVICE)[None]
CausalLM = transformers.AutoModelForCausalLM


def config_of(family, **settings):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 2}
    return getattr(transformers, f"{family}Config")(
        **sizes, num_attention_heads=4, num_key_value_heads=2, vocab_size=500, **settings
    )


def built(config, cls=CausalLM, **settings):
    with torch.device(DEVICE):
        return cls.from_config(config, **settings).eval()


def empty(config, cls=CausalLM, **settings):
    with um.torch.empty_weights():
        return cls.from_config(config, **settings).eval()


def plain(name, cls=CausalLM, **settings):
    model = cls.from_pretrained(name, **settings).to(DEVICE)
    # As loaded, the weights lie unaligned in the mapped file, and CPU kernels then round otherwise.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    return model


def half_of(model):
    return sum(weight.nbytes for weight in model.parameters()) // 2


def in_files(model):
    """The share of the paged bytes that stay in their files."""
    paged = [weight for weight in model.parameters() if hasattr(weight, "_block")]
    read_only = [weight for weight in paged if weight._block.buffer.read_only]
    return sum(weight.nbytes for weight in read_only) / sum(weight.nbytes for weight in paged)


def generated(model):
    out = model.generate(
        IDS,
        attention_mask=torch.ones_like(IDS),
        max_new_tokens=3,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(out.logits)


@torch.no_grad()
def same(model, expected, **inputs):
    inputs = inputs or {"input_ids": IDS}
    settings = [getattr(each, "generation_config", None) for each in (model, expected)]
    return torch.equal(model(**inputs)[0], expected(**inputs)[0]) and settings[0] == settings[1]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A folder with a float32 model and generation settings of its own."""
    folder, model = tmp_path_factory.mktemp("llama"), built(config_of("Llama"))
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=[2, 7], repetition_penalty=1.3
    )
    model.save_pretrained(folder, max_shard_size=half_of(model))
    return folder


@pytest.fixture(params=["from_pretrained", "files"])
def load(request):
    """Loads a folder at half its size in one of the two ways, and gives the plain model too."""

    def load(folder, cls=CausalLM, **settings):
        expected = plain(folder, cls, **settings)
        if request.param == "from_pretrained":
            return um.torch.from_pretrained(folder, cls, half_of(expected), **settings), expected
        model = empty(transformers.AutoConfig.from_pretrained(folder), cls, **settings)
        return um.torch.offload(model, half_of(expected), files=folder), expected

    return load


@pytest.mark.skipif(ON_GPU, reason="it downloads, and is about the simulator")
@pytest.mark.parametrize(
    ("name", "kind", "inputs"),
    [
        ("distilbert/distilgpt2", "ForCausalLM", {"input_ids": IDS}),
        ("google/flan-t5-small", "ForSeq2SeqLM", {"input_ids": IDS, "decoder_input_ids": IDS}),
        ("sentence-transformers/all-MiniLM-L12-v2", "", {"input_ids": IDS}),
        ("facebook/dinov2-small", "", {"pixel_values": torch.ones(1, 3, 28, 28).cumsum(3).sin()}),
    ],
)
def test_public_models_at_half_their_size_give_transformers_results(name, kind, inputs):
    cls = getattr(transformers, f"AutoModel{kind}")
    try:
        expected = plain(name, cls)
    except OSError as why:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {name}: {why}")
    model = um.torch.from_pretrained(name, cls, half_of(expected))
    assert same(model, expected, **inputs) and in_files(model) == 1
    stats = um.torch.manager_of(model).stats()
    assert stats.evictions > 0 and stats.peak_resident_bytes <= half_of(expected)


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_a_model_generates_saves_and_loads_from_its_shards(family, tmp_path):
    config = config_of(family)
    model = built(config, dtype=torch.bfloat16)
    expected, budget = generated(model), half_of(model)
    assert torch.equal(generated(um.torch.offload(model, budget)), expected)

    model.save_pretrained(tmp_path, max_shard_size=budget // 2, save_original_format=False)
    with torch.device("meta"), pytest.raises(um.InvalidInputError, match="empty_weights"):
        um.torch.offload(CausalLM.from_config(config), budget, files=tmp_path)
    model = um.torch.offload(empty(config, dtype=torch.bfloat16), budget, files=tmp_path)
    assert torch.equal(generated(model), expected) and in_files(model) == 1


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1), (torch.float64, 0)])
def test_a_folder_gives_its_settings_and_the_type_asked_for(load, llama, dtype, share):
    model, expected = load(llama, dtype=dtype)
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    assert same(model, expected) and model.generation_config.eos_token_id == [2, 7]
    assert in_files(model) == share


def test_listed_files_bring_their_folders_settings_under_the_users(llama):
    expected, model = plain(llama), empty(config_of("Llama"))
    model.generation_config.repetition_penalty = expected.generation_config.repetition_penalty = 2.0
    um.torch.offload(model, half_of(expected), files=sorted(llama.glob("*.safetensors")))
    assert same(model, expected) and in_files(model) == 1


def test_fused_experts_go_to_memory_and_the_rest_stays_in_files(load, tmp_path):
    built(config_of("Mixtral", num_local_experts=4)).save_pretrained(tmp_path)
    model, expected = load(tmp_path)
    assert same(model, expected) and 0 < in_files(model) < 0.5


def test_old_names_are_paged_from_their_file(load, tmp_path):
    model = built(config_of("Bert"), transformers.AutoModel)
    model.config.save_pretrained(tmp_path)
    state = {
        "bert." + name.replace("LayerNorm.weight", "LayerNorm.gamma"): tensor + 0.01
        for name, tensor in model.state_dict().items()
    }
    safetensors.save_file(state, tmp_path / "model.safetensors")
    model, expected = load(tmp_path, transformers.AutoModel)
    assert same(model, expected) and in_files(model) == 1


@pytest.mark.parametrize(("tied", "dtype"), [(True, torch.float64), (False, torch.float32)])
def test_a_head_is_tied_only_if_its_file_agrees(load, tmp_path, tied, dtype):
    model = built(config_of("Llama", tie_word_embeddings=True))
    model.config.save_pretrained(tmp_path)
    state = model.state_dict()
    state["lm_head.weight"] = state["lm_head.weight"] * (1 if tied else 2)
    safetensors.save_file(state, tmp_path / "model.safetensors")
    model, expected = load(tmp_path, dtype=dtype)
    assert same(model, expected)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_a_whole_file_comes_before_an_older_index(load, llama, tmp_path):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    newer = built(config_of("Llama"))
    safetensors.save_file(newer.state_dict(), tmp_path / "model.safetensors")
    assert torch.equal(load(tmp_path)[0].lm_head.weight, newer.lm_head.weight)


def test_pickled_checkpoints_and_variants_are_paged_from_their_files(llama, tmp_path):
    expected = plain(llama)
    for name in ("config.json", "generation_config.json"):
        shutil.copy(llama / name, tmp_path)
    state = {name: tensor.cpu() for name, tensor in expected.state_dict().items()}
    torch.save(state, tmp_path / "pytorch_model.old.bin")
    model, report = um.torch.from_pretrained(
        tmp_path, budget=half_of(expected), variant="old", output_loading_info=True
    )
    assert same(model, expected) and in_files(model) == 1 and not report["missing_keys"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_what_a_loader_changes_in_place_is_kept(llama, dtype):
    class Doubling:
        @staticmethod
        def from_pretrained(folder, **settings):
            model = CausalLM.from_pretrained(folder, **settings)
            model.lm_head.weight.data[3:].mul_(2)
            return model

    expected = plain(llama, Doubling, dtype=dtype)
    assert same(um.torch.from_pretrained(llama, Doubling, half_of(expected), dtype=dtype), expected)


def test_converted_weights_leave_the_loaders_hands_one_at_a_time(llama):
    seen, most = [], []

    def count(module, name, weight):
        if weight.is_cpu and type(weight) is torch.nn.Parameter and weight.nbytes > 128 << 10:
            seen.append(weakref.ref(weight.untyped_storage()))
            most.append(sum(storage() is not None for storage in seen))

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        um.torch.from_pretrained(llama, budget=96 * WIDTH**2, dtype=torch.float64)
    assert len(most) > 6 and max(most) <= 2
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ


def test_a_converted_model_that_fits_takes_no_host_memory(llama):
    manager = um.Manager(1024 * WIDTH**2)
    model = um.torch.from_pretrained(llama, manager=manager, dtype=torch.float64)
    assert same(model, plain(llama, dtype=torch.float64))
    assert manager.stats().host_bytes == 0


def test_a_model_is_saved_over_its_own_folder(llama, tmp_path):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    expected = plain(llama)
    model = um.torch.from_pretrained(tmp_path, budget=half_of(expected))
    model.save_pretrained(tmp_path)
    assert same(plain(tmp_path), expected) and same(model, expected)


def test_a_damaged_shard_is_named(llama, tmp_path):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(um.InvalidInputError, match=f"{shard.name}.*truncated"):
        um.torch.from_pretrained(tmp_path)
    with pytest.raises(um.InvalidInputError, match=f"{shard.name}.*truncated"):
        um.torch.offload(empty(config_of("Llama")), files=tmp_path)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"num_hidden_layers": 3}, r"layers\.2\..* is not in"), ({"vocab_size": 7}, "has the shape")],
)
def test_files_of_another_model_are_refused_and_change_nothing(llama, change, words):
    config = config_of("Llama")
    config.update(change)
    model = empty(config)
    with pytest.raises(um.InvalidInputError, match=words):
        um.torch.offload(model, "64MiB", files=llama)
    assert all(weight.is_meta for weight in model.parameters())
    assert model.generation_config.repetition_penalty != 1.3


def test_bad_arguments_are_refused_before_loading():
    with pytest.raises(um.InvalidInputError, match="device_map"):
        um.torch.from_pretrained("nowhere", device_map="auto")
    with pytest.raises(um.InvalidInputError, match="lots"):
        um.torch.from_pretrained("nowhere", budget="lots")
    with pytest.raises(TypeError, match="cls"):
        um.torch.from_pretrained("nowhere", "10GiB")


def test_converted_weights_beyond_the_host_limit_go_to_disk(llama, tmp_path, monkeypatch):
    expected = plain(llama, dtype=torch.float64)
    limit = half_of(expected) // 2
    with pytest.raises(um.OutOfMemoryError):
        manager = um.Manager(limit, host_limit=limit)
        um.torch.from_pretrained(llama, manager=manager, dtype=torch.float64)
    monkeypatch.setenv("UM_SPILL_DIR", str(tmp_path))
    manager = um.Manager(limit, host_limit=limit)
    model = um.torch.from_pretrained(llama, manager=manager, dtype=torch.float64)
    assert same(model, expected) and manager.stats().host_bytes <= limit
    assert same(um.torch.restore(model, DEVICE), expected)
