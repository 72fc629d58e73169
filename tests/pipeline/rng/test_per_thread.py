"""A background run and the notebook's cells don't change each other's random numbers."""

import pickle
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from random import gauss

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.random import standard_normal
from sklearn.utils import check_random_state
from torch import nn
from torch.utils.data import DataLoader, Dataset

import dlnb
from dlnb.pipeline.rng import generators, per_thread
from tests.pipeline.rng.test_per_chunk import LAYERS
from tests.support import zoo
from tests.support.plain import Apply, Log, assert_same, batches, fit, mlp

X, Y = batches(16)[0]


def draw():
    ours = torch.rand(()).item(), random.random(), gauss(0, 1), np.random.rand(), standard_normal()
    return sum(ours) + check_random_state(None).rand() + torch.native_dropout(torch.ones(9), 0.5, True)[0].sum().item()


def seed_all(seed):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)


class Cell:
    """Draws in the main thread each time the run's thread calls it, so that the two interleave on any machine."""

    def __init__(self):
        self.asked, self.answered, self.drawn = threading.Semaphore(0), threading.Semaphore(0), Log()
        self.turn = threading.Lock()

    def __call__(self, value=None):
        if threading.current_thread().name.startswith("dlnb") and self.drawn is not None:
            with self.turn:
                self.asked.release()
                self.answered.acquire()
        return value

    def beside(self, run):
        seed_all(7)
        while run.status == "running":
            if self.asked.acquire(timeout=0.01):
                self.drawn.append(draw())
                self.answered.release()
        run.wait()
        self.drawn.append(draw())
        seed_all(7)
        assert len(self.drawn) > 2 and self.drawn == [draw() for _ in self.drawn]
        return run


class Augmented(Dataset):
    def __init__(self, pause, reseeds=False):
        self.pause, self.reseeds = pause, reseeds

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if self.reseeds:  # As for an image and its mask.
            seed_all(random.randrange(1000))
        self.pause()
        return X[index] + draw() / 20, Y[index]


class Noisy(torch.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["params"][0].data += draw() / 100


def assert_independent(start):
    """`start(pause, **options)` trains a new model, and returns it with its run."""
    seed_all(1)
    reference, expected = start(lambda value=None: value)
    seed_all(1)
    model, run = start(cell := Cell(), background=True)
    assert cell.beside(run).history == expected.history
    assert_same(model, reference, 0)


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("reseeds", [False, True])
def test_a_loader_an_optimizer_a_callback_and_a_validation(seed, reseeds):
    def start(pause, **options):
        model, data = mlp(nn.Dropout()), DataLoader(Augmented(pause, reseeds), 4, shuffle=True)
        callbacks = [lambda *_: model[0].bias.data.add_(pause(draw()) / 100)]
        options |= {"optimizer": Noisy, "val": data, "callbacks": callbacks, "seed": seed}
        return model, fit(model, data, epochs=2, stages=2, chunks=2, **options)

    assert_independent(start)


class ThreadedLoader:
    """Starts its thread at the first batch, which `fit` reads before the run goes into the background."""

    def __init__(self, pause):
        self.pause = pause

    def __iter__(self):
        asked, made = queue.SimpleQueue(), queue.SimpleQueue()

        def work():
            while asked.get():
                made.put((X + draw() / 20, Y))

        threading.Thread(target=work).start()
        try:
            for _ in range(4):
                asked.put(self.pause(True))
                yield made.get()
        finally:
            asked.put(False)


@pytest.mark.parametrize("seed", [None, 3])
def test_a_loader_that_draws_in_a_thread_of_its_own(seed):
    def start(pause, **options):
        return (model := mlp()), fit(model, ThreadedLoader(pause), epochs=2, stages=1, chunks=1, seed=seed, **options)

    assert_independent(start)


def in_a_callback(pool):
    begin, drawn = threading.Event(), queue.SimpleQueue()
    if isinstance(pool, ThreadPool):
        pool.apply_async(begin.wait, callback=lambda _: drawn.put(draw()))
    else:
        pool.submit(begin.wait).add_done_callback(lambda _: drawn.put(draw()))
    begin.set()
    return drawn.get()


POOLS = {
    "callback": (ThreadPool, in_a_callback),
    "future": (ThreadPoolExecutor, in_a_callback),
    "sampler": (ThreadPool, lambda pool: sum(pool.imap(float, (draw() for _ in range(1))))),
    "executor": (ThreadPoolExecutor, lambda pool: pool.submit(draw).result()),
    "apply": (ThreadPool, lambda pool: pool.apply_async(func=draw).get()),
    "map": (ThreadPool, lambda pool: pool.map(lambda _: draw(), [0])[0]),
    "imap": (ThreadPool, lambda pool: next(pool.imap(lambda _: draw(), [0]))),
}


@pytest.mark.parametrize(("kind", "ask"), POOLS.values(), ids=POOLS)
def test_a_loader_that_draws_in_a_thread_pool_from_an_earlier_cell(kind, ask):
    def start(pause, **options):
        noisy = lambda batch: (batch[0] + pause(ask(pool)) / 20, batch[1])  # noqa: E731
        return (model := mlp()), fit(model, batches(), epochs=2, stages=1, chunks=1, prepare=noisy, **options)

    with kind(1) as pool:
        ask(pool)
        assert_independent(start)


@pytest.mark.parametrize(("kind", "ask"), POOLS.values(), ids=POOLS)
def test_a_pool_that_a_run_started_draws_the_notebooks_numbers_for_the_notebook(kind, ask):
    seed_all(1)
    expected = [draw(), draw()]
    seed_all(1)
    with per_thread.routing() as own:
        with per_thread.using(own):
            pool = kind(1)
            assert [ask(pool), ask(pool)] == expected
        during = ask(pool)
    with pool:
        assert [during, ask(pool)] == expected


@pytest.mark.parametrize("background", [False, True])
def test_trials_do_not_rewind_a_loader_that_reads_ahead(background):
    asked, made, drawn = queue.SimpleQueue(), queue.SimpleQueue(), Log()

    def data():
        threading.Thread(target=lambda: [made.put(draw()) for _ in iter(asked.get, False)]).start()
        yield from batches()

    def layer(x):  # The loader's thread draws during each call.
        asked.put(True)
        drawn.append(made.get())
        return x

    try:
        fit(mlp(Apply(layer)), data(), seed=1, stages=2, chunks=1, background=background).wait()
    finally:
        asked.put(False)
    assert len(set(drawn)) == len(drawn) > 6


def test_a_refused_background_call_leaves_the_notebooks_generators_and_functions():
    seed_all(1)
    expected, start = draw(), threading.Thread.start
    seed_all(1)
    with pytest.raises(ValueError, match="empty"):
        fit(mlp(), [], seed=2, background=True)
    assert draw() == expected and threading.Thread.start is start


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_layers_that_draw(layer):
    def start(pause, **options):
        def paused(x):
            is_training = dlnb.last_run() is not earlier and threading.current_thread().name == "dlnb-chunk-1"
            return layer(pause(x) if is_training and not dlnb.pipeline.is_recomputing() else x)

        earlier, model = dlnb.last_run(), mlp(Apply(paused), Apply(layer))
        layout = {"balance": [3, 4], "chunks": 2, "recompute": "always", "schedule": "1f1b"}
        return model, fit(model, batches(), seed=1, **layout, **options)

    assert_independent(start)


@pytest.mark.slow
def test_a_loaders_workers_and_a_model_that_is_no_sequential():
    def start(pause, **options):
        model, texts = zoo.Writer(dropout=0.3).double(), zoo.texts()
        noisy = lambda batch: batch | {"gain": torch.tensor(draw() / 20)}  # noqa: E731
        data = DataLoader(texts, None, shuffle=True, num_workers=1, collate_fn=noisy)
        options |= {"val": texts, "prepare": pause, "loss": None}
        return model, fit(model, data, stages=2, chunks=2, recompute="never", **options)

    assert_independent(start)


def test_the_functions_work_as_ever_during_a_run_and_are_the_originals_after_it():
    before = random.random, np.random.rand, gauss, torch.random.default_generator
    with per_thread.routing():
        assert np.random.rand is not before[1] and pickle.loads(pickle.dumps(np.random.rand)) is np.random.rand
        assert 0 <= numba.njit(lambda: np.random.rand() * random.random())() < 1
    after = random.random, np.random.rand, gauss, torch.random.default_generator
    assert all(old is new for old, new in zip(before, after, strict=True))
    assert 0 <= numba.njit(lambda: np.random.rand() * random.random())() < 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_fused_dropout_on_a_gpu():
    def start(**options):
        return fit(mlp(Apply(F.dropout)), batches(), epochs=30, seed=1, chunks=1, devices="cuda:0", **options)

    expected, run, drawn = start().losses, start(background=True), []
    torch.manual_seed(7)
    while run.status == "running":
        drawn.append(torch.rand((), device="cuda").item())
    torch.manual_seed(7)
    assert run.wait().losses == expected and drawn == [torch.rand((), device="cuda").item() for _ in drawn]


def test_the_notebook_waits_to_draw_on_a_gpu_while_the_run_has_borrowed_its_generator(monkeypatch):
    monkeypatch.setattr("dlnb.pipeline.rng.random_ops.device_of", lambda *_: torch.device("cuda"))
    borrowed, stand_in = threading.Event(), torch.Generator().manual_seed(1)

    def borrow():
        with per_thread.swapped_state(stand_in, torch.default_generator):
            borrowed.set()
            threading.Event().wait(0.2)

    with generators.using(generators.capture()):
        expected = torch.rand(3)
    with per_thread.routing():
        per_thread.share_gpus([torch.device("cuda")])
        (thread := threading.Thread(target=borrow)).start()
        borrowed.wait()
        assert_same(torch.rand(3), expected, 0)
        thread.join()
    torch.rand(())
    assert not torch._C._dispatch_tls_is_dispatch_key_included(per_thread.random_ops._KEY)


def test_a_loaders_thread_draws_on_undisturbed_during_callbacks_and_validation():
    drawn, pool = [], ThreadPoolExecutor(1)
    asked, answered = queue.SimpleQueue(), queue.SimpleQueue()

    def prefetch():
        while asked.get():
            answered.put((random.random(), np.random.rand(), torch.rand(()).item()))

    def meanwhile(*_):
        asked.put(True)
        drawn.append(answered.get())
        return {"val_loss": random.random()}

    random.seed(5), np.random.seed(5), torch.manual_seed(5)
    pool.submit(prefetch)
    try:
        fit(mlp(), batches(), callbacks=[meanwhile], val=meanwhile, val_every=1)
    finally:
        asked.put(False)
    python, numpy, generator = random.Random(5), np.random.RandomState(5), torch.Generator().manual_seed(5)
    assert drawn == [(python.random(), numpy.rand(), torch.rand((), generator=generator).item()) for _ in range(9)]
