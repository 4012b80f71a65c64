"""Quantized, adapted and saved models of transformers and diffusers, from tiny configs."""

import copy

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import amp
from tests.rig import assert_identical, backward, start

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
RECIPES = {
    "O1": {"level": "O1", "half_dtype": F16},
    "O2": {"level": "O2", "half_dtype": F16},
    "auto": {"level": "auto", "half_dtype": BF16},
    "O3": {"level": "O3", "half_dtype": BF16},
}
recipes = pytest.mark.parametrize("recipe", RECIPES)
IDS = (torch.arange(4)[:, None] * 5 + torch.arange(8)) % 32
BATCH = {"input_ids": IDS, "labels": IDS}
Llama = transformers.LlamaForCausalLM


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    options = {"num_hidden_layers": 1, "tie_word_embeddings": True, "initializer_range": 0.1}
    return Llama(transformers.LlamaConfig(vocab_size=32, **sizes, **options))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=32, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def train(model, recipe, steps=1, **options):
    """The losses. With no recipe, in plain torch."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    if recipe:
        start(model, optimizer, **RECIPES[recipe] | options, max_loss_scale=256)
    model.train()
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append((loss := model(**BATCH).loss).item())
        backward(loss, optimizer) if recipe else loss.backward()
        optimizer.step()
    return losses


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def assert_loads_what_was_saved(kind, folder, file):
    state = kind.from_pretrained(folder).state_dict()
    assert_identical({name: state[name] for name in file}, file)


# ---- saving ----


@recipes
@pytest.mark.parametrize("make", [llama, t5])
def test_from_pretrained_gives_back_what_was_saved(tmp_path, make, recipe):
    model = make()
    keys = saved(model, tmp_path / "plain").keys()
    train(model, recipe, keep_fp32=["*norm"])
    state, dtype, half = model.state_dict(), model.dtype, RECIPES[recipe]["half_dtype"]

    file = saved(model, tmp_path / "whole")
    assert_identical(file, {name: state[name].float() for name in keys})
    assert_loads_what_was_saved(type(model), tmp_path / "whole", file)

    with amp.save_in_half(model):
        file = saved(model, tmp_path / "half")
    asked = [name for name in keys if ".wo." in name and half == F16]
    live = {name: model.get_parameter(name) for name in keys}
    assert_identical(file, {n: live[n] if n in asked else live[n].to(half) for n in keys})
    assert_loads_what_was_saved(type(model), tmp_path / "half", file)
    assert model.dtype == dtype


@pytest.mark.parametrize("dtype", [F32, F16])
def test_a_state_that_is_passed_in_loads_back_too(tmp_path, dtype):
    model = llama()
    train(model, "O2")
    state = {name: value.to(dtype, copy=True) for name, value in model.state_dict().items()}
    del state["lm_head.weight"]
    assert_loads_what_was_saved(Llama, tmp_path, saved(model, tmp_path, state_dict=state))


def test_a_copy_saves_its_masters_and_other_models_save_as_ever(tmp_path):
    model = llama()
    train(model, "O2")
    amp.reset()
    assert_loads_what_was_saved(Llama, tmp_path, saved(copy.deepcopy(model), tmp_path))
    llama().bfloat16().save_pretrained(tmp_path)
    assert Llama.from_pretrained(tmp_path).dtype == BF16


def test_a_diffusers_model_keeps_what_it_asks_for_and_loads_back(tmp_path):
    kind = diffusers.WanTransformer3DModel
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "ffn_dim": 8, "num_layers": 1}
    model = kind(**sizes, text_dim=8, freq_dim=8, rope_max_seq_len=8)
    want = saved(model, tmp_path)
    loaders = dict(kind.from_pretrained(tmp_path, torch_dtype=BF16).named_parameters())
    start(model, None, "O2", half_dtype=BF16)
    assert_identical(dict(model.named_parameters()), loaders)
    assert_identical(saved(model, tmp_path), want)
    with amp.save_in_half(model):
        assert_identical(saved(model, tmp_path), loaders)


# ---- what the model asks for ----


def loud_t5():
    model = t5()
    feed_forward = model.encoder.block[0].layer[1].DenseReluDense
    feed_forward.wi.weight.data *= 1000
    feed_forward.wo.weight.data *= 60
    return model


@pytest.mark.parametrize("recipe", ["O1", "O2", "auto"])
def test_t5s_wo_stays_in_range(recipe):
    want = train(loud_t5(), None)
    assert train(loud_t5(), recipe, half_dtype=F16) == pytest.approx(want, rel=1e-3)


def test_the_monitor_finds_the_inf_that_t5_clamps():
    model = loud_t5()
    for module in model.modules():
        module._keep_in_fp32_modules = None
    optimizer = torch.optim.SGD(model.parameters())
    start(model, optimizer, "O2", loss_scale=1)
    with amp.monitor(model, optimizer) as monitor:
        backward(model(**BATCH).loss, optimizer)
        optimizer.step()
    assert "keep_fp32=['encoder.block.0.layer.1.DenseReluDense.wo'" in monitor.report()


# ---- LoRA, on half and quantized bases ----


def nf4(storage):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=BF16,
        bnb_4bit_quant_storage=storage,
    )


@pytest.fixture(scope="module")
def load_base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    llama().save_pretrained(folder)
    configs = {"nf4": nf4(torch.uint8), "nf4 as bf16": nf4(BF16)}
    configs["int8"] = transformers.BitsAndBytesConfig(load_in_8bit=True)

    def load(kind):
        options = (
            {"quantization_config": configs[kind], "device_map": "cpu"} if kind in configs else {}
        )
        model = Llama.from_pretrained(folder, dtype=BF16, **options)
        if kind == "torchao":
            quantize_(model.model.layers, Int8WeightOnlyConfig())
        return model

    return load


def with_lora(base):
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"]))


def raw(tensor):
    return getattr(tensor, "qdata", tensor.data).view(torch.uint8).clone()


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("recipe", ["O1", "O2", "auto"])
@pytest.mark.parametrize("kind", ["bf16", "nf4", "nf4 as bf16", "int8", "torchao"])
def test_lora_trains_saves_and_reloads_without_amp(tmp_path, load_base, kind, recipe):
    plain, model = with_lora(load_base(kind)), with_lora(load_base(kind))
    want = train(plain, None, 4)
    packed = {n: raw(p) for n, p in model.named_parameters() if type(p) is not torch.nn.Parameter}
    assert bool(packed) == (kind != "bf16")
    assert train(model, recipe, 4) == pytest.approx(want, rel=0.01)
    assert want[-1] < 0.95 * want[0]

    state = model.state_dict()
    assert_identical({name: raw(state[name]) for name in packed}, packed)
    frozen = [name for name, p in model.named_parameters() if not p.requires_grad]
    assert F32 not in {state[name].dtype for name in frozen}
    model.save_pretrained(tmp_path)
    loss = model(**BATCH).loss.item()

    amp.reset()
    again = peft.PeftModel.from_pretrained(load_base(kind), tmp_path).train()
    assert_identical(*map(peft.get_peft_model_state_dict, (again, model)))
    assert again(**BATCH).loss.item() == pytest.approx(loss, rel=0.01)


def test_generate_behind_peft_is_inside_auto():
    model, flags = start(with_lora(llama()), None, "auto"), []
    norm = model.get_base_model().model.norm
    norm.register_forward_hook(lambda *_: flags.append(torch.is_autocast_enabled("cpu")))
    model.generate(input_ids=IDS, max_new_tokens=1)
    assert flags == [True]


@pytest.mark.parametrize("recipe", ["O1", "O2", "auto"])
def test_a_4_bit_model_saves_and_loads(tmp_path, load_base, recipe):
    model = load_base("nf4 as bf16").requires_grad_(False).train()
    want = model(**BATCH).loss.item()
    start(model, None, **RECIPES[recipe])
    model.save_pretrained(tmp_path)
    amp.reset()
    again = Llama.from_pretrained(tmp_path, device_map="cpu").train()
    assert again(**BATCH).loss.item() == pytest.approx(want, rel=0.01)
