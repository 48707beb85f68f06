import asyncio
import concurrent.futures
import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import troupe
from models import traced

X = np.arange(12, dtype=np.float32).reshape(3, 4) / 10


@pytest.fixture
def mlp():
    module = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    traced(module, "mlp.onnx", x=torch.ones(2, 4))
    return module


def pipeline_of(function, **options):
    return troupe.Pipeline(
        troupe.Model().input("x", np.float32, [None, 4]).add("own", function, ["x"], ["y"], **options),
        devices="cpu",
    )


@pytest.mark.parametrize(
    "given",
    [X, np.asfortranarray(X), X.astype(">f8"), np.broadcast_to(X, X.shape), X.tolist(), X[::-1][::-1]],
)
def test_takes_arrays_however_they_lie(mlp, given):
    with troupe.Pipeline("mlp.onnx", devices=["cpu", "cpu"]) as pipeline:
        y = pipeline.run({"x": given})["y"]
    np.testing.assert_allclose(y, mlp(torch.from_numpy(X)).detach(), atol=1e-6)


def test_gives_tensors_for_tensors_and_keeps_bfloat16(mlp):
    x = torch.from_numpy(X).bfloat16().requires_grad_()
    traced(nn.ReLU(), "relu.onnx", x=x)
    assert torch.equal(troupe.Pipeline("relu.onnx").run({"x": x})["y"], x)
    assert np.array_equal(troupe.Pipeline("relu.onnx").run({"x": X})["y"], x.detach().float())


def test_serves_a_module_in_eval_mode_and_leaves_it_as_it_was():
    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Dropout(0.5))

        def forward(self, x, gain):
            y = self.layers(x) * gain
            return {"linear": y if x.shape[2] < 10 else -y, "total": y.sum((1, 2))}

    module, x = Module(), torch.randn(5, 2, 7)
    pipeline = troupe.Pipeline(module, example={"x": torch.randn(1, 2, 3), "gain": 2}, devices="cpu,cpu")
    assert module.layers.training
    torch.testing.assert_close(pipeline.run({"x": x, "gain": 2}), module.eval()(x, 2))
    with pytest.raises(troupe.Refusal, match=r"exported for x.shape\[2\] <"):
        pipeline.run({"x": torch.randn(5, 2, 10), "gain": 2})
    with pytest.raises(troupe.Refusal, match="constants"):
        pipeline.run({"x": x, "gain": 3})


def test_a_future_outlives_its_pipeline_and_can_be_awaited():
    future = pipeline_of(np.sqrt).submit({"x": X})
    gc.collect()
    assert isinstance(future, concurrent.futures.Future)
    assert np.array_equal(future.result()["y"], np.sqrt(X))

    async def both(pipeline):
        return [await pipeline.submit({"x": X}), await asyncio.wrap_future(pipeline.submit({"x": -X}))]

    assert [outputs["y"][0, 1] for outputs in asyncio.run(both(pipeline_of(np.sign)))] == [1, -1]


def test_functions_mix_with_files(mlp):
    model = troupe.Model().input("levels", np.uint8, [None, 4])
    model.add(
        "scale", lambda levels: levels / np.float32(255), ["levels"], ["x"], returns=[(np.float32, [None, 4])]
    )
    model.add("mlp", "mlp.onnx", ["x"], ["y"])
    model.add(
        "best",
        lambda y: (y.argmax(1), y.max(1)),
        ["y"],
        ["label", "score"],
        device=1,
        returns=lambda y: [("int64", y[1][:1]), (y[0], y[1][:1])],
    )
    levels = np.arange(12, dtype=np.uint8).reshape(3, 4) * 20
    outputs = troupe.Pipeline(model, devices="cpu,cpu").run({"levels": levels})
    expected = mlp(torch.from_numpy(levels) / 255).detach().max(1)
    assert np.array_equal(outputs["label"], expected.indices)
    np.testing.assert_allclose(outputs["score"], expected.values, atol=1e-6)


def test_a_function_that_raises_fails_its_request_alone():
    pipeline = pipeline_of(lambda x: x[:, :1] if x[0, 0] > 5 else x + 1 / int(x[0, 0]))
    with pytest.raises(troupe.StageError, match="own") as raised:
        pipeline.run({"x": X})
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    with pytest.raises(troupe.StageError, match=r"gave float32\[3, 1\] in place of float32\[3, 4\]"):
        pipeline.run({"x": X + 9})
    assert pipeline.run({"x": X + 1})["y"][0, 0] == 2


def test_requests_are_withdrawn_by_cancelling_and_by_their_time():
    may_go_on, seen = threading.Event(), []
    pipeline = pipeline_of(lambda x: (may_go_on.wait(), seen.append(x[0, 0]), x)[-1])
    first, second, third = (pipeline.submit({"x": X + n}, timeout=0 if n == 2 else None) for n in range(3))
    assert second.cancel()
    may_go_on.set()
    pipeline.close()
    assert first.done()
    assert isinstance(third.exception(), troupe.DeadlineExceeded)
    assert seen == [0]


def test_bad_arguments_are_named(mlp):
    with pytest.raises(ValueError, match=r"absent\.onnx"):
        troupe.Pipeline("absent.onnx")
    with pytest.raises(TypeError, match="'microbatches'"):
        troupe.Pipeline("mlp.onnx", microbatches=2)
    with pytest.raises(TypeError, match="threads cannot be 'two'"):
        troupe.Pipeline("mlp.onnx", threads="two")
    with pytest.raises(troupe.DoesNotFit):
        troupe.Pipeline("mlp.onnx", devices="cpu@100B", example={"x": X})
    with pytest.raises(troupe.Refusal, match="numbers"):
        troupe.Pipeline("mlp.onnx").run({"x": ["a"]})


def test_a_plan_needs_no_devices_and_shows_its_page(mlp):
    plan = troupe.plan(
        "mlp.onnx", shape={"x": (64, 4)}, train=True, devices="cuda:0@1GiB,cuda:1@1GiB", cut="/2/Gemm"
    )
    assert plan.first_nodes == ["/0/Gemm", "/2/Gemm"]
    assert "cuda:1" in str(plan)
    assert plan._repr_html_().startswith("<iframe")
    assert "&lt;script" in plan._repr_html_()


def test_logs_through_logging(mlp, caplog):
    troupe.Pipeline("mlp.onnx", html="page.html", capture=(5, 6), example={"x": X}).close()
    assert [(one.name, one.levelname) for one in caplog.records if "nothing was recorded" in one.message] == [
        ("troupe", "WARNING")
    ]


def test_ctrl_c_ends_a_wait_at_once():
    may_go_on = threading.Event()
    pipeline = pipeline_of(lambda x: (os.kill(os.getpid(), signal.SIGINT), may_go_on.wait(), x)[-1])
    with pytest.raises(KeyboardInterrupt):
        pipeline.run({"x": X})
    may_go_on.set()


def test_needs_only_numpy_and_exits_with_requests_in_flight(mlp):
    script = """if True:
        import sys, numpy, troupe
        pipeline = troupe.Pipeline("mlp.onnx", devices="cpu,cpu")
        futures = [pipeline.submit({"x": numpy.ones((rows, 4))}) for rows in range(1, 200)]
        print(sorted({"torch", "onnx", "transformers"} & sys.modules.keys()))
        print("cublas" in open("/proc/self/maps").read())"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("[]\nFalse\n", "")


def test_the_command_is_the_program(mlp):
    command = [sys.executable, "-m", "troupe", "inspect", "mlp.onnx"]
    assert "0.weight" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_readmes_example_runs(capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    exec(readme.partition("```python\n")[2].partition("```")[0], {"__name__": "readme"})
    assert float(capsys.readouterr().out.split()[-1]) < 0.1


def test_nested_outputs_get_names_and_nested_inputs_are_refused():
    class Nested(nn.Module):
        def forward(self, x, more=()):
            return {"last": x + 1, "all": (x * 2, x * 3)}

    x = torch.ones(2, 3)
    assert troupe.Pipeline(Nested(), example={"x": x}).run({"x": x})["all.1"].tolist() == (x * 3).tolist()
    with pytest.raises(troupe.Refusal, match=r"more\.0 is a tensor in a list"):
        troupe.Pipeline(Nested(), example={"x": x, "more": [x]})


def test_a_pipeline_that_runs_its_owners_method_is_freed():
    class Owner:
        def __init__(self):
            self.pipeline = pipeline_of(self.double)

        def double(self, x):
            return x * 2

    owner = weakref.ref(Owner())
    gc.collect()
    assert owner() is None


def test_waiting_for_futures_hears_of_a_cancelled_one():
    release = threading.Event()
    with pipeline_of(lambda x: release.wait() and x) as pipeline:
        future = pipeline.submit({"x": X})
        future.cancel()
        done = concurrent.futures.wait([future], timeout=0).done
        release.set()
    assert done == {future}
