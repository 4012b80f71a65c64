"""The Accelerator and the Trainer on two ranks: under DDP, `fully_shard` and the FSDP2 plugin.

With a `device` that is a GPU they use NCCL, and are no more than there are GPUs.
"""

import os
import warnings
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers  # noqa: F401 (beside a GPU, this file is left out where it is missing)
from accelerate.state import AcceleratorState

import amp
from tests.L1.distributed.pool import Pool
from tests.L1.integrations import hugging_face as hf
from tests.L1.integrations import test_accelerate as loop
from tests.L1.integrations import test_trainer as trainer
from tests.rig import one_weight


def set_ups(*usual):
    """All of them in a long run."""
    every = [(e, recipe) for e in ("DDP", "fully_shard", "plugin") for recipe in hf.RECIPES]
    return pytest.mark.parametrize(("engine", "recipe"), every if hf.LONG else usual)


@pytest.fixture(scope="module")
def pools():
    yield (started := {})
    for pool in started.values():
        pool.close()


@pytest.fixture
def on_ranks(pools, device, tmp_path):
    def run(case, engine, recipe):
        on_gpus = device.type == "cuda"
        kind = (min(2, torch.cuda.device_count()), "nccl") if on_gpus else (2, "gloo")
        pools[kind] = pool = pools.get(kind) or Pool(*kind)
        given = {"case": case.__name__, "engine": engine, "recipe": recipe, "folder": tmp_path}
        if errors := pool.run("tests.L1.integrations.test_accelerate_ranks", "on_a_rank", given):
            pools.pop(kind).close()
            pytest.fail("\n".join(errors), pytrace=False)

    return run


def also_on_a_cpu(state, *args, fsdp_plugin=None, start=AcceleratorState.__init__, **kwargs):
    """Accelerate takes up the plugin only on a GPU, though nothing in it needs one."""
    start(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None and hf.is_on_cpu():
        state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
        accelerate.PartialState._shared_state["distributed_type"] = state.distributed_type


def on_a_rank(case, **given):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ["OMP_NUM_THREADS"] = "1"
    with hf.isolated(), mock.patch.object(AcceleratorState, "__init__", also_on_a_cpu):
        globals()[case](**given)


def accelerator_case(engine, recipe, folder):
    with pytest.raises(ValueError, match=r"DDP or FSDP .* Launch one process"):
        loop.Accelerator(cpu=hf.is_on_cpu(), amp=hf.options("O1-bf16", update_in_backward=True))
    settings = {"sharded": engine == "fully_shard"}
    if engine == "plugin":
        settings["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    for clip in loop.CLIPS if hf.LONG else ("norm", "value"):
        loop.test_accumulation_clipping_and_a_skip_follow_fp32(recipe, clip, **settings)
    loop.test_a_checkpoint_resumes_bit_for_bit(recipe, folder, **settings)
    run = loop.Run(recipe, **settings)
    assert hasattr(run.model, "module" if engine == "DDP" else "reshard")
    if engine != "DDP":
        with pytest.raises(ValueError, match="only the first rank's part"):
            run.accelerator.register_for_checkpointing(amp.EMA(run.model))


class Heads(torch.nn.ModuleList):
    def forward(self, count, x):
        return sum(head(x).sum() for head in list(self)[:count])


def heads_case(engine, recipe, folder):
    """Under no_sync, the first rank has no gradient for the second optimizer."""
    unused = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)
    given = {"cpu": hf.is_on_cpu(), "kwargs_handlers": [unused], "amp": hf.options(recipe)}
    accelerator, heads = loop.Accelerator(**given), Heads([one_weight(), one_weight()])
    optimizers = (torch.optim.SGD(head.parameters(), lr=0.25) for head in heads)
    model, *optimizers = accelerator.prepare(heads, *optimizers)
    rank, x = accelerator.process_index, torch.ones(1, device=accelerator.device)
    with accelerator.no_sync(model):
        accelerator.backward(model(1 + rank, x))
    accelerator.backward(model(2, x))
    for optimizer in optimizers:
        optimizer.step()
    assert hf.weights(heads).tolist() == [0.5, 0.625 if accelerator.num_processes > 1 else 0.75]


def trainer_case(engine, recipe, folder):
    settings = {"make": trainer.sharded if engine == "fully_shard" else trainer.llama}
    settings |= {"fsdp": True} if engine == "plugin" else {}
    tests = [
        trainer.test_training_and_evaluation_follow_fp32,
        trainer.test_a_skip_is_logged_and_a_checkpoint_resumes_bit_for_bit,
        trainer.test_training_again_goes_on_and_so_does_another_trainer,
        trainer.test_the_best_model_comes_back_exactly_and_loads_without_amp,
    ]
    for test in tests if hf.LONG else tests[: 3 if engine == "DDP" else 2]:
        test(recipe=recipe, tmp_path=folder, **settings)


def half_lora_case(engine, recipe, folder):
    """As `from_pretrained` gives a model. FSDP's shards have to be fp32 all the same."""

    def run(recipe, dtype, **settings):
        def make():
            return trainer.lora().bfloat16().to(dtype)

        return trainer.trained(trainer.trainer_for(recipe, folder, make, **settings))

    expected = run(None, torch.float32, learning_rate=0.05)
    results = run(recipe, torch.bfloat16, learning_rate=0.05, fsdp=True)
    trainer.assert_all_near(results, expected, recipe)


def compiled_case(engine, recipe, folder):
    # The pool has wrapped Tensor.to, so the graph breaks there.
    warnings.filterwarnings("ignore", "Dynamo does not know how to trace .*TensorBase.to")
    settings = {"fsdp": engine == "plugin", "torch_compile_backend": "eager"}
    expected = trainer.trained(trainer.trainer_for(None, folder))
    compiled = trainer.trainer_for(recipe, folder, **settings)
    if engine == "DDP":  # with the plugin, transformers itself cannot train after this
        compiled.evaluate()
    results = trainer.trained(compiled)
    trainer.assert_all_near(results, expected, recipe)


@pytest.mark.long
@pytest.mark.parametrize("engine", ["DDP", "plugin"])
def test_a_compiled_model(on_ranks, engine):
    on_ranks(compiled_case, engine, "O2-fp16")


def test_optimizers_that_only_some_ranks_reach(on_ranks):
    on_ranks(heads_case, "DDP", "O2-fp16")


def test_adapters_in_half_under_the_plugin(on_ranks):
    on_ranks(half_lora_case, "plugin", "auto-bf16")


@set_ups(("DDP", "O1-fp16"), ("DDP", "auto-bf16"), ("plugin", "O2-fp16"))
def test_the_accelerator(on_ranks, engine, recipe):
    on_ranks(accelerator_case, engine, recipe)


@set_ups(("DDP", "O2-fp16"), ("fully_shard", "auto-bf16"))
def test_the_trainer(on_ranks, engine, recipe):
    on_ranks(trainer_case, engine, recipe)
