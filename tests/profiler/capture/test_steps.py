"""Steps and phases, against delays that are planted on a clock of the test's own."""

import copy
import pickle
import sys
import threading
import time
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader, dataloader

import dlnb
from tests.support import loops
from tests.support.counting import in_new_python


def profile(**options):
    return dlnb.profile(progress=False, **options)


def phases(data=0, forward=0, backward=0, optimizer=0, other=0):
    return pytest.approx(locals(), abs=1e-6)


def rows(rec):
    return rec._history.total.rows


def test_a_plain_loop(wait):
    model = loops.small(loops.Planted(wait(2), wait(3)))
    with profile() as rec:
        wait(100)()
        loops.train(model, loops.loader(load=wait(1 / 8)), loops.Optimizer(model, wait(4)), wait(5))
        wait(100)()
    assert (rec.steps, rows(rec), rec._history.status) == (8, 64, "finished")
    assert rec.phases == phases(8, 16, 24, 32, 40)


@pytest.mark.parametrize("source", ["generator", "function"])
def test_batches_that_no_loader_makes(wait, source):
    model, batch = loops.small(loops.Planted(wait(2))), next(iter(loops.loader()))
    optimizer = loops.Optimizer(model)

    def get_batch():
        wait(1)()
        return batch

    with profile() as rec:
        if source == "generator":
            loops.train(model, (get_batch() for _ in range(9)), optimizer, wait(5))
        else:
            for _ in range(9):
                x, y = get_batch()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                wait(5)()
    assert (rec.steps, rows(rec)) == (9, 72)
    assert (rec.phases["data"], rec.phases["forward"]) == pytest.approx((8, 18))
    assert sys.getprofile() is None


def test_accumulation_with_the_loss_as_forward_and_validation_as_no_step(wait):
    model = loops.small(loops.Planted(wait(2), wait(3)))
    optimizer = loops.Optimizer(model, wait(4))
    with profile() as rec:
        for _ in range(2):
            for number, (x, y) in enumerate(loops.loader(), 1):
                output = model(x)
                wait(1)()
                nn.functional.cross_entropy(output, y).backward()
                if number % 4 == 0:
                    optimizer.step()
            with torch.no_grad():
                for x, _ in loops.loader(16):
                    model(x)
    assert (rec.steps, rows(rec)) == (4, 128)
    assert rec.phases == phases(0, 16 * 3 + 4 * 2, 16 * 3, 16)
    assert rec._history.total.longest == pytest.approx(4 * 6 + 4)


def test_several_optimizers_and_then_another_loop(wait):
    first, second, third = (loops.small() for _ in range(3))
    pair = [(model, loops.Optimizer(model, wait(1))) for model in (first, second)]
    with profile() as rec:
        for x, _ in loops.loader():
            for model, optimizer in pair:
                model(x).sum().backward()
                optimizer.step()
        loops.train(third, list(loops.loader(24)))
    assert rec.steps == 8 + 3 and rec.phases["optimizer"] == pytest.approx(16)


SCHEDULES = {  # The optimizers that step on each batch. In lower case, a model only adds to its gradients.
    "a GAN": lambda n: "DG",
    "the generator at every fifth batch": lambda n: "DG" if n % 5 == 4 else "D",
    "from the first batch on": lambda n: "D" if n % 5 else "DG",
    "and before the critic": lambda n: "D" if n % 5 else "GD",
    "the generator after a warm-up": lambda n: "DG" if n > 6 else "D",
    "the critic after a warm-up": lambda n: "GD" if n > 6 else "G",
    "a critic that rests": lambda n: "DG" if n % 4 < 2 else "G",
    "three steps of the critic": lambda n: "DDDG",
    "after the generator's": lambda n: "GDDD",
    "three optimizers": lambda n: "DEG" if n % 3 == 2 else "DE",
    "accumulation": lambda n: "DG" if n % 4 == 3 else "dg",
    "accumulation in one of them": lambda n: "DG" if n % 4 == 3 else "Dg",
}


def play(schedule, batches, models):
    for number, (x, _) in enumerate(batches):
        for letter in schedule(number):
            model, optimizer = models[letter.upper()]
            model(x).sum().backward()
            if letter.isupper():
                optimizer.step()


def players():
    return {letter: (model := loops.small(), torch.optim.SGD(model.parameters(), 0)) for letter in "DEG"}


@pytest.mark.parametrize("source", [iter, list], ids=["loader", "list"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_optimizers_that_take_turns_count_as_the_one_that_steps_most_often(name, source):
    batches = loops.loader(160) if source is iter else list(loops.loader(160))
    most = max(map("".join(map(SCHEDULES[name], range(20))).count, "DEG"))
    with profile() as rec:
        play(SCHEDULES[name], batches, players())
    assert rec.steps == most


@pytest.mark.parametrize("kept", [False, True])
def test_loops_that_follow_each_other_add_up(kept):
    batches, earlier = list(loops.loader(32)), []
    with profile() as rec:
        for schedule in ("D", "DG", "G", "DG"):
            play(lambda _: schedule, batches, models := players())  # noqa: B023
            earlier += [models] * kept
        for _ in range(2):
            play(lambda _: "D", batches, models)
            play(lambda _: "E", batches, models)
    assert rec.steps == 8 * 4


def test_a_new_optimizer_at_every_step_and_compiled_optimizers_that_take_turns():
    batches, models = list(loops.loader()), players()
    with profile() as rec:
        for batch in batches:
            loops.train(models["D"][0], [batch])
    assert rec.steps == 8
    torch.compiler.reset()
    for letter, (model, optimizer) in models.items():
        step = torch.compile(lambda optimizer=optimizer: optimizer.step(), backend="eager")
        models[letter] = model, SimpleNamespace(step=step)
    with profile() as rec:
        play(SCHEDULES["a GAN"], batches, models)
    assert rec.steps == 8


def test_a_closure_recomputation_and_a_model_of_bare_tensors(wait):
    model, x, calls = loops.small(loops.Planted(wait(2), wait(3))).eval(), torch.randn(4, 8), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        calls.append(torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).square().mean())
        calls[-1].backward()
        return calls[-1]

    with profile() as rec:
        optimizer.step(closure)
    assert rec.steps == 1 and rec.phases == phases(0, 2 * len(calls), 5 * len(calls))

    weight = torch.ones(8, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    with profile() as rec:
        for x, _ in loops.loader():
            wait(2)()
            (x @ weight).sum().backward()
            optimizer.step()
    assert rec.steps == 8 and rec.phases == phases(forward=16)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = loops.small()

    def forward(self, x):
        return self.layers(x)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["model", "in place", "function", "whole step", "optimizer"])
@pytest.mark.parametrize("warm", [False, True])
def test_compiled_code_has_the_same_graphs_and_results(form, warm):
    from torch._dynamo.utils import counters

    def run(profiled):
        torch.manual_seed(0)
        torch.compiler.reset()
        counters.clear()
        model = Own()
        optimizer = torch.optim.Adam(model.parameters())
        call, update = model, optimizer.step
        if form == "in place":
            model.compile(backend="eager", fullgraph=True)
        elif form in ("model", "function"):
            call = torch.compile(model if form == "model" else lambda x: model(x), backend="eager", fullgraph=True)
        elif form == "optimizer":
            update = torch.compile(lambda: optimizer.step(), backend="eager")

        def step(x, y):
            nn.functional.cross_entropy(call(x), y).backward()
            update()
            optimizer.zero_grad()

        step = torch.compile(step, backend="eager") if form == "whole step" else step
        for batch in loops.loader(24 * warm):
            step(*batch)
        with profile() if profiled else memoryview(b"") as rec:
            for batch in loops.loader():
                step(*batch)
        return rec, model.state_dict(), (counters["stats"]["unique_graphs"], set(counters["graph_break"]))

    (_, wanted, graphs), (rec, found, profiled_graphs) = run(False), run(True)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert rec.steps == 8 and all(rec.phases[name] > 0 for name in ("data", "forward", "backward", "optimizer"))
    assert profiled_graphs == graphs


@pytest.mark.slow
def test_hugging_faces_trainer(wait, tmp_path):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = loops.small(loops.Planted(wait(2), wait(3)))

        def forward(self, x, labels):
            return {"loss": nn.functional.cross_entropy(self.layers(x), labels)}

    def collate(items):
        wait(1)()
        return dict(zip(("x", "labels"), torch.utils.data.default_collate(items), strict=True))

    options = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    arguments = TrainingArguments(
        tmp_path, **options, use_cpu=True, report_to=[], disable_tqdm=True, save_strategy="no"
    )
    trainer = Trainer(Model(), arguments, collate, loops.Rows())
    with profile() as rec:
        trainer.train()
    assert (rec.steps, rows(rec)) == (trainer.state.global_step, 64)
    assert rec.phases == phases(8, 16, 24)


@pytest.mark.parametrize("background", [False, True])
def test_a_pipeline_has_its_own_steps_and_not_the_planners(background):
    model = loops.small(loops.Planted(lambda: time.sleep(0.01)))
    with profile() as rec:
        options = {"balance": [2, 2], "chunks": 2, "progress": False, "background": background}
        dlnb.fit(model, loops.loader(), loss="cross_entropy", val=loops.loader(), epochs=2, **options).wait()
    assert (rec.steps, rows(rec)) == (16, 128) and min(rec.phases.values()) > 0
    assert [stage["seconds"] >= 0.02 * number for number, stage in enumerate(rec._history.facts["stages"])] == [
        True
    ] * 2
    assert "work in a step" in str(rec)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("keras"), reason="needs Keras")
def test_torch_and_keras_that_the_block_itself_imports():
    code = """
    import os, sys, dlnb
    os.environ["KERAS_BACKEND"] = "torch"
    with dlnb.profile(progress=False) as rec:
        assert "torch" not in sys.modules
        from tests.support import loops
        loops.train(loops.small(), loops.loader())
    with dlnb.profile(progress=False) as fitted:
        import keras, numpy as np
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(np.ones((50, 3)), np.ones(50), batch_size=8, epochs=2, validation_split=0.2, verbose=0)
    assert {type(each).__name__ for each in [keras.__loader__, loops.torch.__spec__.loader]} == {"SourceFileLoader"}
    assert not hasattr(keras.callbacks.CallbackList.on_train_batch_end, "__wrapped__")
    print(rec.steps, fitted.steps, int(model.optimizer.iterations))
    """
    assert in_new_python(code) == "8 10 10"


def hooked():
    places = [nn.Module, DataLoader, dataloader._BaseDataLoaderIter]
    hooks = [*optimizers._global_optimizer_pre_hooks, *optimizers._global_optimizer_post_hooks]
    return [
        *map(dict, map(vars, places)),
        torch.autograd._engine_run_backward,
        hooks,
        sys.getprofile(),
        [each for each in sys.meta_path if not type(each).__module__.startswith("wrapt.")],  # wrapt's stays, idle.
    ]


@pytest.mark.parametrize("ending", [None, ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("ops", [False, True])
def test_no_result_changes_and_no_hook_stays(ending, ops):
    def run():
        torch.manual_seed(0)
        model = loops.small(nn.BatchNorm1d(16))

        def after(number):
            copies.append(pickle.loads(pickle.dumps(copy.deepcopy(model))))
            if ending and number == 3:
                raise ending

        try:
            loops.train(model, loops.loader(shuffle=True, num_workers=1), after=after)
        finally:
            states.append([model.state_dict(), torch.get_rng_state()])

    states, copies = [], []
    with pytest.raises(ending) if ending else memoryview(b""):
        run()
    before = hooked()
    with pytest.raises(ending) if ending else memoryview(b""), profile(ops=ops) as rec:
        run()
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert hooked() == before and not torch.autograd._profiler_enabled()
    assert vars(copies[-1]).keys() == vars(copies[0]).keys() and not copies[-1]._forward_hooks
    assert (
        rec._history.status == {None: "finished", ZeroDivisionError: "failed", KeyboardInterrupt: "interrupted"}[ending]
    )


def test_nested_profiles_and_a_loop_in_another_thread():
    loops.train(loops.small(), loops.loader())
    before = hooked()
    with profile() as outer:
        loops.train(loops.small(), loops.loader(16))
        with profile() as inner:
            loops.train(loops.small(), loops.loader(24))
        thread = threading.Thread(target=loops.train, args=(loops.small(), loops.loader()))
        thread.start()
        thread.join()
    assert (inner.steps, outer.steps) == (3, 13) and hooked() == before


def test_a_model_can_be_scripted_traced_and_exported_meanwhile():
    model, x = loops.small().eval(), torch.randn(3, 8)
    with profile():
        forms = [torch.jit.script(model), torch.jit.trace(model, x)] if hasattr(torch.jit, "trace") else []
        forms += [torch.fx.symbolic_trace(model)]
        forms += [torch.export.export(model, (x,), strict=strict).module() for strict in (False, True)]
        assert model._compiled_call_impl is None
    for form in forms:
        assert torch.equal(form(x), model(x))


def test_ops_name_the_costliest_operator_and_module():
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.ReLU(), loops.Planted(lambda: time.sleep(0.2))))
    with profile(ops=True) as rec:
        loops.train(model, loops.loader(48))
    ops = rec._history.facts["ops"]
    assert ops["steps"] == 3 and ops["modules"][0][:2] == ["1.1 (Planted)", pytest.approx(1)]
    assert any(name.startswith("aten::") for name, _, _ in ops["operators"]) and "1.1 (Planted)" in str(rec)
    with profile(ops=True) as rec, torch.profiler.profile():
        loops.train(loops.small(), loops.loader())
    assert rec.steps == 8 and "Operators: unavailable" in str(rec)


def test_a_look_at_the_data_and_a_later_prediction_are_not_the_loop(wait):
    model = loops.small(loops.Planted(wait(0.1)))
    with profile() as rec:
        *_, (x, _) = loops.loader(800)
        wait(50)()
        loops.train(model, loops.loader())
        wait(50)()
        model(x)
    assert (rec.steps, rows(rec), rec.phases) == (8, 64, phases(forward=0.9))


def test_a_loader_that_reads_ahead_and_validation_with_gradients_on(wait):
    def ahead(loader):
        batches = iter(loader)
        batch = next(batches)
        for following in batches:
            yield batch
            batch = following
        yield batch

    model = loops.small(loops.Planted(wait(2)))
    with profile() as rec:
        for _ in range(3):
            loops.train(model, ahead(loops.loader()))
            for x, _ in loops.loader(num_workers=1):
                model(x)
    assert (rec.steps, rows(rec), rec._history.total.longest) == (24, 192, pytest.approx(2))
    assert rec._history.facts["loader"]["workers"] == 0


def test_optimizers_that_step_inside_the_backward_pass():
    model = loops.small()
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda _, own=torch.optim.SGD([weight], 0.1): own.step())  # noqa: B008
    with profile() as rec:
        for x, _ in loops.loader():
            model(x).sum().backward()
    assert (rec.steps, rows(rec)) == (8, 64)


def test_a_model_of_functions_with_a_module_as_its_loss(wait):
    weight, loss = torch.ones(8, requires_grad=True), nn.MSELoss()
    optimizer = torch.optim.SGD([weight], 0.1)
    with profile() as rec:
        for _ in range(5):
            wait(2)()
            loss(weight * 2, torch.ones(8)).backward()
            optimizer.step()
    assert rec.phases == phases(forward=8)


def test_ops_leave_the_users_scheduled_profiler_alone():
    with profile(ops=True), torch.profiler.profile(schedule=torch.profiler.schedule(wait=3, warmup=1, active=3)) as own:
        loops.train(loops.small(), loops.loader(56), after=lambda _: own.step())
    assert sum(each.count for each in own.key_averages() if each.key == "aten::addmm") == 6


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("keras"), reason="needs Keras")
def test_keras_on_jax_with_several_steps_in_a_call():
    code = """
    import os, dlnb, numpy as np
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse", steps_per_execution=8)
    with dlnb.profile(progress=False) as rec:
        model.fit(np.ones((80, 3)), np.ones(80), batch_size=4, epochs=2, verbose=0)
    print(rec.steps)
    """
    assert in_new_python(code) == "40"


@pytest.mark.parametrize(
    "collate", [lambda items: torch.stack(items, 1), list], ids=["sequence first", "list of pictures"]
)
def test_samples_are_counted_whichever_axis_they_are_on(collate):
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with profile() as rec:
        for batch in torch.utils.data.DataLoader(list(torch.ones(10, 7, 3)), 4, collate_fn=collate):
            model(batch[0]).sum().backward()
            optimizer.step()
    assert (rec.steps, rows(rec)) == (3, 10)
