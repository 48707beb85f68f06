"""LoRA and quantisation, against PEFT and ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import peft
import pytest
import safetensors.torch
import torch
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn
from torch.nn import functional

import troupe
from models import HOSTS, greedy_tokens, pytorch_losses, shaken, traced

NEXT_TOKENS = {"labels": "input_ids", "shift_labels": True, "lr": 0.01}
X = torch.randn(4, 3, 64, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    """`second` is a Gemm, and the others are MatMul."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(64, 39), nn.Linear(39, 32), nn.Linear(32, 5)

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh().flatten(0, 1)).tanh().view(-1, x.shape[1], 32))


@pytest.fixture
def net():
    module = Net()
    traced(module, "net.onnx", x=X)
    return module


def batch_of(ids):
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def by_onnx_runtime(path):
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"x": X.numpy()})[0])


def trained(file, steps=5, **options):
    trainer = troupe.Trainer(file, lr=0.02, **options)
    return trainer, [trainer.step({"x": X, "labels": X[..., :5]}) for _ in range(steps)]


def pefts_losses(module, steps=5):
    return pytorch_losses(
        lambda _: functional.mse_loss(module(X), X[..., :5]),
        range(steps),
        torch.optim.AdamW(module.parameters(), 0.02),
    )


@pytest.mark.parametrize("devices", HOSTS)
def test_gives_pefts_losses_from_its_adapter_and_peft_loads_the_result(llama, llama_folder, devices):
    config = peft.LoraConfig(
        r=4,
        lora_alpha=3,
        target_modules="all-linear",
        use_rslora=True,
        rank_pattern={"k_proj": 2},
        alpha_pattern={"up_proj": 9},
        task_type="CAUSAL_LM",
    )
    module = peft.get_peft_model(llama, config)
    module.save_pretrained("start")
    batches = [torch.randint(256, (4, 10)) for _ in range(20)]
    trainer = troupe.Trainer(
        troupe.Model.from_pretrained(llama_folder, adapter="start"), devices=devices, **NEXT_TOKENS
    )
    expected = pytorch_losses(
        lambda ids: module(ids, labels=ids).loss, batches, torch.optim.AdamW(module.parameters(), 0.01)
    )
    assert [trainer.step(batch_of(ids)) for ids in batches] == pytest.approx(expected, abs=1e-4)

    trainer.save_adapter("tuned")
    loaded = peft.PeftModel.from_pretrained(module.unload(), "tuned")
    logits = troupe.Pipeline(trainer.model()).run(batch_of(batches[0]))["logits"]
    torch.testing.assert_close(logits, loaded(batches[0]).logits, atol=1e-4, rtol=0)
    generator = troupe.from_pretrained(llama_folder, adapter="tuned", devices=devices)
    assert generator.generate([[1, 2, 3]], max_new_tokens=8, stop_token=[]) == [
        greedy_tokens(loaded, [1, 2, 3], 8)
    ]


def test_new_adapters_spare_the_head_and_are_merged_on_saving(net):
    trainer, losses = trained("net.onnx", lora_rank=3, lora_alpha=6, checkpoint="kept")
    assert losses[0] == pytest.approx(functional.mse_loss(net(X), X[..., :5]).item(), abs=1e-6)
    assert losses[-1] < 0.8 * losses[0]
    assert sorted(trainer.state_dict()) == [
        f"{layer}.lora_{part}.weight" for layer in ("first", "second") for part in "AB"
    ]
    for path in ("merged.onnx", "merged.safetensors"):
        trainer.save(path)
    trainer.save_adapter("tuned")
    trainer.close()

    adapted = peft.PeftModel.from_pretrained(net, "tuned")
    torch.testing.assert_close(by_onnx_runtime("merged.onnx"), adapted(X))
    assert len(onnx.load("merged.onnx").graph.node) == len(onnx.load("net.onnx").graph.node)
    merged = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(
        safetensors.torch.load_file("merged.safetensors"),
        {name: merged[name] for name in ("first.weight", "second.weight")},
    )

    assert all(
        "lora_" in name
        for name in safetensors.torch.load_file(next(Path("kept").glob("*/tensors.safetensors")))
    )
    assert (
        trained("net.onnx", 2, checkpoint="kept", resume=True)[1]
        == trained("net.onnx", 7, lora_rank=3, lora_alpha=6)[1][5:]
    )
    with pytest.raises(troupe.Refusal, match="frozen weights differ"):
        trained("merged.onnx", checkpoint="kept", resume=True)


def test_a_module_that_is_saved_whole_is_trained_too(net):
    module = peft.get_peft_model(
        net, peft.LoraConfig(r=2, target_modules=["second"], modules_to_save=["head"])
    )
    shaken(module.base_model.model.head.modules_to_save).requires_grad_()
    module.save_pretrained("start")
    trainer, losses = trained("net.onnx", adapter="start")
    assert losses == pytest.approx(pefts_losses(module), abs=1e-5)
    trainer.save_adapter("start")
    torch.manual_seed(0)
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(Net(), "start")(X), module(X), atol=1e-4, rtol=0
    )


def test_frozen_stages_run_no_backward_pass_and_hold_only_their_weights(net):
    trainer, _ = trained(
        "net.onnx",
        lora_rank=2,
        lora_targets="head",
        devices="cpu,cpu",
        cut="/head/MatMul",
        trace="trace.json",
    )
    used = trainer.report()["devices"][0]["planned_bytes_by_use"]
    assert not any(size for use, size in used.items() if use.startswith(("gradients", "optimizer")))
    trainer.close()
    names = {event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]}
    assert {name.split("/")[1] for name in names if name.endswith("_grad_kernel_time") and "/" in name} == {
        "head"
    }


def rounded(weight, bits):
    """llama.cpp's Q4_0 and Q8_0, with scales in float32."""
    blocks = functional.pad(weight, (0, -weight.shape[1] % 32)).unflatten(1, (-1, 32))
    peaks = blocks.gather(2, blocks.abs().argmax(2, keepdim=True))
    scales, lowest = (peaks / -8, -8) if bits == 4 else (peaks.abs() / 127, -128)
    return ((blocks / scales + 0.5).floor().clamp(lowest, -lowest - 1) * scales).flatten(1)[
        :, : weight.shape[1]
    ]


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_is_lora_on_the_rounded_weights(net, bits):
    for layer in (net.first, net.second, net.head):
        layer.weight.data = rounded(layer.weight.data, 8 if layer is net.head else bits)
    module = peft.get_peft_model(
        net, peft.LoraConfig(r=2, target_modules=["first", "second"], init_lora_weights=False)
    )
    module.save_pretrained("start")
    options = {"adapter": "start", "quantize": f"int{bits}"}
    torch.testing.assert_close(
        troupe.Pipeline("net.onnx", precision="fp32", **options).run({"x": X})["y"], module(X)
    )
    torch.testing.assert_close(
        troupe.Pipeline("net.onnx", **options).run({"x": X})["y"], module(X), atol=0.02, rtol=0
    )
    trainer, losses = trained("net.onnx", devices="cpu,cpu", **options)
    assert losses == pytest.approx(pefts_losses(module), abs=1e-5)
    assert sum(stage["weight_bytes"] for stage in trainer.report()["stages"]) < 0.5 * 4 * sum(
        one.numel() for one in module.parameters()
    )


def test_quantizing_spares_what_is_trained(net):
    net.first.weight.data = rounded(net.first.weight.data, 4)
    net.first.requires_grad_(False)
    assert trained("net.onnx", quantize="int4", freeze="first")[1] == pytest.approx(
        pefts_losses(net), abs=1e-5
    )
    with pytest.raises(troupe.Refusal, match="all are trained"):
        trained("net.onnx", quantize="int4")


def test_an_adapter_of_a_quantised_file_stays_a_branch(net):
    quantizer = MatMulNBitsQuantizer(onnx.load("net.onnx"), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file("int4.onnx")
    trainer, losses = trained("int4.onnx", lora_rank=4, lora_targets=["first", "head"])
    assert losses[0] == pytest.approx(
        functional.mse_loss(by_onnx_runtime("int4.onnx"), X[..., :5]).item(), abs=1e-5
    )
    trainer.save("tuned.onnx")
    onnx.checker.check_model("tuned.onnx")
    after = functional.mse_loss(by_onnx_runtime("tuned.onnx"), X[..., :5]).item()
    assert after == pytest.approx(trainer.evaluate({"x": X, "labels": X[..., :5]}).loss, abs=1e-5)
    assert after < 0.8 * losses[0]


def test_dropout_is_for_steps_alone(net):
    peft.get_peft_model(
        net, peft.LoraConfig(r=2, target_modules=["first"], lora_dropout=0.5, init_lora_weights=False)
    ).save_pretrained("start")
    trainer = troupe.Trainer("net.onnx", adapter="start", lr=0)
    assert len({trainer.step({"x": X, "labels": X[..., :5]}) for _ in range(3)}) == 3
    torch.testing.assert_close(
        troupe.Pipeline(troupe.Model("net.onnx", adapter="start")).run({"x": X})["y"], net.eval()(X)
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"use_dora": True}, "has use_dora"),
        ({"peft_type": "IA3"}, "only LORA"),
        ({"init_lora_weights": "pissa"}, "changes the base weights"),
        ({"lora_alpha": "8"}, "damaged"),
    ],
)
def test_another_kind_of_adapter_is_refused(net, change, reason):
    peft.get_peft_model(net, peft.LoraConfig(target_modules=["first"])).save_pretrained("start")
    config = Path("start/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change), encoding="utf-8-sig")
    with pytest.raises(troupe.Refusal, match=reason):
        troupe.Model("net.onnx", adapter="start")


def test_an_adapter_of_another_model_is_refused(net, llama_folder):
    net.first = nn.Linear(8, 39)
    peft.get_peft_model(net, peft.LoraConfig(target_modules=["first"])).save_pretrained("start")
    with pytest.raises(troupe.Refusal, match="takes 8 numbers"):
        troupe.Model("net.onnx", adapter="start")
    with pytest.raises(troupe.Refusal, match='is for "first", and the model has none'):
        troupe.Model.from_pretrained(llama_folder, adapter="start")
    with pytest.raises(troupe.Refusal, match='"third" matches no product'):
        troupe.Model("net.onnx", lora_rank=1, lora_targets="third")
    with pytest.raises(troupe.Refusal, match="no adapter to save"):
        troupe.Trainer("net.onnx").fit({"x": X, "labels": np.ones((4, 3, 5)) * 2}, save_adapter="tuned")


def test_the_model_of_a_trainer_has_what_was_trained_beside_packed_weights(net):
    trainer, _ = trained("net.onnx", quantize="int4", freeze="first")
    trainer.save("trained.safetensors")
    net.load_state_dict(safetensors.torch.load_file("trained.safetensors"), strict=False)
    net.first.weight.data = rounded(net.first.weight.data, 4)
    (y,) = troupe.Pipeline(trainer.model()).run({"x": X}).values()
    # Inference rounds the input of a packed product to int8.
    torch.testing.assert_close(y, net(X), atol=0.02, rtol=0)


def test_saving_spares_the_weights_that_a_stored_adapter_needs(net):
    with pytest.raises(troupe.Refusal, match="would replace the job's own model"):
        trained("net.onnx", lora_rank=2, checkpoint="kept")[0].save("net.onnx")


def test_a_weight_that_peft_stores_without_training_it_stays_frozen(net):
    module = peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["head"]))
    weight = module.base_model.model.head.base_layer.weight.data.mul_(2)
    module.save_pretrained("start")
    file, key = "start/adapter_model.safetensors", "base_model.model.head.base_layer.weight"
    safetensors.torch.save_file(safetensors.torch.load_file(file) | {key: weight}, file)
    trainer, losses = trained("net.onnx", adapter="start")
    assert losses == pytest.approx(pefts_losses(module), abs=1e-5)
    trainer.save_adapter("start")
    torch.manual_seed(0)
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(Net(), "start")(X), module(X), atol=1e-4, rtol=0
    )
