import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel as DDP

import amp
from tests.L1.distributed import rig
from tests.L1.distributed.doors import Run
from tests.L1.distributed.pool import Pool
from tests.L1.distributed.test_fully_shard import sharded

ENGINES = [1, 2, 3, "offload", "ddp", "fsdp"]


def build(engine, seed=None):
    """The model, its optimizer, and a function that runs steps."""
    amp.reset()
    if engine not in ("ddp", "fsdp", "alone"):
        model = rig.net(seed, scalar=engine != 2)
        model, optimizer = rig.to_zero(engine, model, rig.adam(model), growth_interval=2)
        return model, optimizer, lambda steps: rig.zero_steps(model, optimizer, steps)
    model = sharded() if engine == "fsdp" else rig.net(seed)
    scale = amp.DynamicScale(rig.SCALE, growth_interval=2)
    model, optimizer = amp.initialize(model, rig.adam(model), opt_level="O2", loss_scale=scale)
    model = DDP(model) if engine == "ddp" else model

    def run(steps):
        for step in steps:
            optimizer.zero_grad()
            rig.scaled_backward(rig.loss_of(model, step), optimizer)
            optimizer.step()

    return model, optimizer, run


def everything(model, optimizer):
    def whole(value):
        return value.full_tensor() if hasattr(value, "full_tensor") else value.clone()

    saved = optimizer.state_dict()
    scaler = optimizer.grad_scaler.loss_scaler if "grad_scaler" in saved else None
    return {
        "weights": rig.values(model),
        "state": {k: {n: whole(v) for n, v in s.items()} for k, s in saved["state"].items()},
        "lr": saved["param_groups"][0]["lr"],
        "scaler": (scaler or amp._amp_state.loss_scalers[0]).state_dict(),
    }


@pytest.mark.parametrize("engine", ENGINES)
def test_resumes_bit_identically(ranks, engine, tmp_path):
    model, optimizer, run = build(engine)
    run([0])
    amp.save_sharded(tmp_path, model, optimizer)
    run([1, 2])
    optimizer.param_groups[0]["lr"] = 0.003
    amp.save_sharded(tmp_path, model, optimizer, {"step": 3})
    assert [path.name for path in tmp_path.iterdir()] == ["save-2"]
    run([3, 4])
    expected = everything(model, optimizer), list(model.buffers())

    model, optimizer, run = build(engine, seed=7)
    assert amp.load_sharded(tmp_path, model, optimizer) == {"step": 3}
    run([3, 4])
    rig.assert_same((everything(model, optimizer), list(model.buffers())), expected)


def test_torchs_own_state_dict_helpers_resume_a_model_from_fully_shard(ranks, tmp_path):
    model, optimizer, run = build("fsdp")
    run([0, 1])
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"weights": weights, "state": state}, checkpoint_id=tmp_path)
    scalers = amp.state_dict()
    run([2])
    expected = everything(model, optimizer)

    model, optimizer, run = build("fsdp")
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"weights": weights, "state": state}, checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    amp.load_state_dict(scalers)
    run([2])
    rig.assert_same(everything(model, optimizer), expected)


def die_before_a_step():
    model, optimizer, run = build(1)
    run([0])
    optimizer.backward(rig.loss_of(model, 1))
    if dist.get_rank() == 1:
        os._exit(1)
    optimizer.step()


def test_a_rank_that_dies_before_a_step_ends_the_others():
    pool = Pool(2)
    try:
        survivor, dead = sorted(pool.run(__name__, "die_before_a_step", {}, 60))
    finally:
        pool.close()
    assert dead == "rank 1: died"
    assert "RuntimeError" in survivor


def save_from_each_level(folder):
    for level in (1, 3):
        model, optimizer, run = build(level)
        run(range(3))
        amp.save_sharded(folder / str(level), model, optimizer)
        expected = everything(model, optimizer)
        if dist.get_rank() == 0:
            torch.save(expected, folder / f"{level}.pt")


def die_while_saving(folder):
    model, optimizer, run = build(3)
    amp.load_sharded(folder / "3", model, optimizer)
    run([3])
    if dist.get_rank() == 1:
        dcp.FileSystemWriter.write_data = lambda *_: os._exit(1)
    amp.save_sharded(folder / "3", model, optimizer)


@pytest.fixture(scope="module")
def crash(tmp_path_factory):
    """Two ranks save, and then one dies in the middle of the next save."""
    folder, pool = tmp_path_factory.mktemp("saved"), Pool(2)
    try:
        assert not pool.run(__name__, "save_from_each_level", {"folder": folder})
        errors = pool.run(__name__, "die_while_saving", {"folder": folder}, 60)
    finally:
        pool.close()
    return folder, errors


@pytest.fixture
def saved(crash):
    return crash[0]


def test_a_rank_that_dies_ends_the_other_with_an_error(crash):
    survivor, dead = sorted(crash[1])
    assert dead == "rank 1: died"
    assert "RuntimeError" in survivor
    assert sorted(path.name for path in (crash[0] / "3").iterdir()) == ["save-1", "save-2"]


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("engine", [1, 3, "ddp"])
@pytest.mark.parametrize("level", [1, 3])
@pytest.mark.covering(1)
def test_loads_on_another_number_of_ranks(ranks, engine, level, saved):
    model, optimizer, run = build(engine)
    amp.load_sharded(saved / str(level), model, optimizer)
    rig.assert_same(everything(model, optimizer), torch.load(saved / f"{level}.pt"))
    run([3])
    assert not amp.last_step(optimizer).skipped


@pytest.mark.parametrize("level", [1, 3])
def test_loads_without_a_process_group(level, saved):
    expected = torch.load(saved / f"{level}.pt")
    model, optimizer, _ = build("alone", seed=7)
    amp.load_sharded(saved / str(level), model, optimizer)
    rig.assert_same(everything(model, optimizer), expected)

    plain = rig.net(7)
    amp.load_sharded(saved / str(level), plain, rig.adam(plain))
    rig.assert_same(rig.values(plain), expected["weights"])


def test_a_checkpoint_that_does_not_fit_loads_nothing(saved, tmp_path):
    model = rig.net(7)
    with pytest.raises(FileNotFoundError, match="no finished checkpoint"):
        amp.load_sharded(tmp_path, model, rig.adam(model))
    with pytest.raises(ValueError, match="parameter groups"):
        amp.load_sharded(saved / "1", model, rig.sgd(model))
    other = rig.net(7, scalar=False)
    with pytest.raises(ValueError, match=r"temperature is \(\) in the checkpoint"):
        amp.load_sharded(saved / "1", other, rig.adam(other))
    with mock.patch("amp.distributed.checkpoint.VERSION", 2):
        amp.save_sharded(tmp_path, rig.net(0), torch.optim.SGD([{"params": []}]))
    with pytest.raises(ValueError, match="format version 2"):
        amp.load_sharded(tmp_path, model, rig.adam(model))
    rig.assert_same(rig.values(model), rig.values(rig.net(7)))


def line():
    return Run("zero 2", rig.Line(), rig.plain_sgd)


def test_a_run_keeps_its_scale_when_the_checkpoint_had_none(ranks, tmp_path):
    model = rig.Line()
    model, optimizer = amp.convert_to_zero(model, rig.plain_sgd(model), 3)
    amp.save_sharded(tmp_path, model, optimizer)
    run = line()
    amp.load_sharded(tmp_path, run.model, run.optimizer)
    assert run.optimizer.loss_scale == 4
    run.optimizer.load_state_dict(optimizer.state_dict())
    assert run.optimizer.loss_scale == 4


def test_a_run_without_a_scale_stays_so(ranks, tmp_path):
    run, model = line(), rig.Line()
    amp.save_sharded(tmp_path, run.model, run.optimizer)
    model, optimizer = amp.convert_to_zero(model, rig.plain_sgd(model), 3)
    amp.load_sharded(tmp_path, model, optimizer)
    assert optimizer.loss_scale == 1


def test_another_optimizers_checkpoint_loads_nothing(ranks, tmp_path):
    run, other = line(), Run("zero 1", rig.Line(), rig.adam)
    run.train(run.model(rig.rank_input()))
    amp.save_sharded(tmp_path, run.model, run.optimizer)
    with pytest.raises(ValueError, match="another kind of optimizer"):
        amp.load_sharded(tmp_path, other.model, other.optimizer)
    with pytest.raises(ValueError, match="another kind of optimizer"):
        other.optimizer.load_state_dict(run.optimizer.state_dict())
    assert rig.numbers(other.model) == [1, 1]


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_save_deletes_only_what_a_save_wrote(tmp_path):
    model = rig.Line()
    optimizer = rig.plain_sgd(model)
    amp.save_sharded(tmp_path, model, optimizer)
    shutil.copytree(tmp_path / "save-1", tmp_path / "save-20")
    dcp.save({"own": torch.ones(1)}, checkpoint_id=tmp_path / "save-30", no_dist=True)
    (tmp_path / "save-500").mkdir()
    (tmp_path / "save-500" / "model.pt").write_text("mine")
    theirs = {name for name in files_in(tmp_path) if not name.startswith("save-1/")}
    (tmp_path / "save-1" / "notes.txt").write_text("mine")
    for extra in ("older", "newer"):
        amp.save_sharded(tmp_path, model, optimizer, extra)
    kept = {name for name in files_in(tmp_path) if not name.startswith("save-502/")}
    assert kept == {*theirs, "save-1/notes.txt"}
    shutil.copytree(tmp_path / "save-30", tmp_path / "save-900")
    assert amp.load_sharded(tmp_path, model, optimizer) == "newer"


def test_a_save_replaces_one_of_the_first_release(tmp_path):
    """That left no mark of its own."""
    model = rig.Line()
    amp.save_sharded(tmp_path, model, rig.plain_sgd(model))
    (tmp_path / "save-1" / ".amp").unlink()
    amp.save_sharded(tmp_path, model, rig.plain_sgd(model))
    assert [path.name for path in tmp_path.iterdir()] == ["save-2"]


def test_a_damaged_file_is_named_on_every_rank_and_nothing_is_loaded(ranks, tmp_path):
    run = line()
    amp.save_sharded(tmp_path, run.model, run.optimizer)
    run.train(run.model(rig.rank_input()))
    one = torch.ones(1).numpy().tobytes()
    for name, damage in [
        (".metadata", lambda data: data[:100]),
        (".metadata", lambda data: b""),
        ("__0_0.distcp", lambda data: data[:-100]),
        ("__0_0.distcp", lambda data: data.replace(one, bytes(4))),
    ]:
        file = tmp_path / "save-1" / name
        whole = file.read_bytes()
        dist.barrier()
        if dist.get_rank() == 0:
            file.write_bytes(damage(whole))
        dist.barrier()
        with pytest.raises(ValueError, match=f"{name} is missing, cut short or damaged"):
            amp.load_sharded(tmp_path, run.model, run.optimizer)
        if dist.get_rank() == 0:
            file.write_bytes(whole)
        dist.barrier()
    assert rig.numbers(run.model) == [-0.5, 0]


def test_a_model_with_a_child_called_model_loads_its_own_state_and_the_bare_one(ranks):
    model = rig.Line()
    model.model = rig.Line()
    model, _ = rig.to_zero(2, model, rig.plain_sgd(model))
    for value, prefix in [(2, ""), (3, "model.")]:
        state = model.state_dict().items()
        model.load_state_dict({k.removeprefix(prefix): v * 0 + value for k, v in state})
        assert [v.item() for v in model.state_dict().values()] == [value] * 4


def test_a_parameter_that_is_no_replica_is_warned_of(ranks, tmp_path):
    model = rig.net()
    with pytest.warns(UserWarning, match="keeps only one value"):
        amp.save_sharded(tmp_path, model, rig.sgd(model))
