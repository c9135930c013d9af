"""What the stand-in device cannot show: real streams, pinned memory, graphs, NCCL and NVML."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import ExponentialLR

import trackhub
from tests.helpers import run_script
from tests.training.toys import batches, echo, linear, sgd, trainer_for, weights
from trackhub import Events, distributed
from trackhub.device import HostCopy
from trackhub.loggers.setup.means import Terms

pytestmark = pytest.mark.cuda


@contextmanager
def waiting_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def pinned(pairs):
    return [(x.pin_memory(), y.pin_memory()) for x, y in pairs]


def keep_the_stream_busy():
    torch.cuda._sleep(50_000_000)


def logged(key):
    return list(trackhub.read_run("run").scalars[key].values)


@pytest.mark.parametrize(
    "options",
    [{}, {"prefetch": True}, {"amp_dtype": torch.bfloat16}, {"gradient_accumulation_steps": 2, "max_grad_norm": 1}],
    ids=str,
)
def test_the_full_loop_never_waits(options):
    model, data = linear().cuda(), pinned(batches(100))
    optimizer = sgd(model)
    trainer = trainer_for(model, optimizer, device="cuda", **options)
    trackhub.setup_common_training_handlers(trainer, output_names=["loss"], log_every_iters=1, clear_cuda_cache=False)
    losses = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(trainer.state.output))
    with trackhub.setup_logging(trainer, optimizer, log_every_iters=1, run_dir="run"), waiting_is_an_error():
        trainer.run(data)
    assert logged("training/loss") == torch.stack(losses).tolist()
    assert len(logged("training/metrics/loss")) == 100


def test_metrics_are_summed_without_waiting():
    scores, labels = torch.eye(4, device="cuda"), torch.tensor([0, 1, 0, -100], device="cuda")
    metrics = [trackhub.Accuracy(ignore_index=-100), trackhub.TopKCategoricalAccuracy(1, ignore_index=-100)]
    loss = trackhub.Loss(mse_loss)
    with waiting_is_an_error():
        for metric in metrics:
            metric.update((scores, labels))
        loss.update((scores, scores + 2))
    assert [metric.compute() for metric in (*metrics, loss)] == pytest.approx([2 / 3, 2 / 3, 4])


def test_prefetched_batches_stay_whole_while_the_device_lags():
    def train(prefetch):
        model = linear().cuda()
        trainer = trainer_for(model, device="cuda", prefetch=prefetch)
        trainer.add_event_handler(Events.ITERATION_STARTED, keep_the_stream_busy)
        trainer.run(pinned(batches(20)))
        return weights(model)

    assert train(prefetch=True) == train(prefetch=False)


@pytest.mark.parametrize("fused", [False, True])
def test_an_fp16_overflow_skips_the_update_and_the_scheduler(fused):
    model, data = linear().cuda(), batches(5)
    data[2][1].fill_(3e4)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scheduler, scaler = ExponentialLR(optimizer, 0.5), torch.amp.GradScaler(init_scale=8.0)
    trainer = trainer_for(model, optimizer, device="cuda", amp_mode="amp", scaler=scaler)
    trackhub.setup_common_training_handlers(trainer, lr_scheduler=scheduler)
    assert (trainer.run(data).optimizer_step, scheduler.last_epoch, scaler.get_scale()) == (4, 4, 4)


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
@pytest.mark.parametrize("options", [{"skip_nonfinite": True}, {"amp_mode": "amp"}], ids=str)
def test_a_fused_optimizer_skips_without_waiting(options):
    model, scaler = linear().cuda(), "amp_mode" in options and torch.amp.GradScaler(init_scale=8.0)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    trainer = trainer_for(model, optimizer, device="cuda", scaler=scaler, **options)
    with ExitStack() as steps:
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda: steps.enter_context(waiting_is_an_error()))
        trainer.add_event_handler(Events.ITERATION_COMPLETED, steps.close)
        trainer.run(pinned(batches(5, nan_at=3)))
    assert trainer.state.optimizer_step == optimizer.state[model.weight]["step"] == 4


def test_a_resume_gives_an_object_its_tensors_back_on_the_gpu():
    def command():
        engine = trackhub.Engine(lambda *_: None)
        engine.state_dict_user_keys.append("weights")
        engine.state.weights = torch.ones(2, device="cuda")
        trackhub.setup_common_training_handlers(engine, to_save={"a": engine}, output_path=".", resume_from="auto")
        return engine.run([0]).weights

    assert [command().is_cuda, command().is_cuda] == [True, True]


def test_manual_seed_reaches_the_gpu():
    trackhub.manual_seed(11)
    assert torch.cuda.initial_seed() == 11


def test_a_late_nan_reaches_no_checkpoint(tmp_path):
    model = linear().cuda()
    trainer = trainer_for(model, device="cuda")
    trackhub.setup_common_training_handlers(trainer, to_save={"model": model}, output_path=".", save_every_iters=3)
    trainer.run(batches(50, nan_at=5))
    assert "iteration 5" in str(trainer.failure)
    assert [path.name for path in tmp_path.glob("*.pt")] == ["training_model_3.pt"]


def test_a_logger_reads_what_a_side_stream_has_yet_to_compute():
    with trackhub.HubLogger(run_dir="run") as logger, torch.cuda.stream(torch.cuda.Stream()), waiting_is_an_error():
        value = torch.zeros((), device="cuda")
        for step in range(5):
            keep_the_stream_busy()
            logger.log_metrics({"value": value.add_(1)}, step=step)
    assert logged("value") == [1, 2, 3, 4, 5]


def test_a_graphs_output_is_logged_after_each_replay_and_never_in_the_capture():
    value, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with trackhub.HubLogger(run_dir="run") as logger:
        with pytest.warns(trackhub.TrackhubWarning, match="CUDA graph"), torch.cuda.graph(graph):
            logger.log_metrics({"value": value.add_(1)}, step=0)
        with waiting_is_an_error():
            for step in range(1, 4):
                graph.replay()
                logger.log_metrics({"value": value}, step=step)
    assert logged("value") == [1, 2, 3]


def test_torchmetrics_follow_the_batches_to_the_gpu():
    torchmetrics = pytest.importorskip("torchmetrics")
    metrics = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=2)}
    evaluator = trackhub.create_supervised_evaluator(nn.Identity(), metrics, "cuda")
    assert evaluator.run([(torch.eye(2), torch.tensor([0, 0]))]).metrics == {"accuracy": 0.5}


def test_gpu_statistics_the_memory_summary_and_the_cache(capsys):
    engine = echo()
    trackhub.setup_common_training_handlers(engine, with_gpu_stats=True, log_every_iters=1, with_profiler=True)
    torch.empty(2**26, device="cuda")
    reserved = torch.cuda.memory_reserved()
    assert 0 <= engine.run([0]).metrics["gpu:0 mem(%)"] <= 100
    assert "CUDA memory summary" in capsys.readouterr().out
    assert torch.cuda.memory_reserved() < reserved


def test_the_recorder_does_not_abort_a_capture_that_follows_a_logged_warm_up():
    value = torch.zeros((), device="cuda")
    with trackhub.HubLogger(run_dir="run") as logger:
        for step in range(1, 4):
            logger.log_metrics({"value": value}, step)
            logger.log_histogram("spread", value, step)
            logger.log_image("picture", torch.zeros(2, 2, device="cuda"), step)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                value.add_(1)
                time.sleep(0.3)  # The recorder's turn comes in this time.
            graph.replay()
    assert logged("value") == [0, 1, 2]


def test_a_copy_is_awaited_on_another_thread_during_a_capture():
    value = torch.ones((), device="cuda")
    copy = HostCopy(value.clone())
    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        value.add_(1)
        seen = thread.submit(lambda: (copy.is_ready(), copy.wait().item())).result()
    graph.replay()
    assert (seen, value.item()) == ((True, 1), 2)


class WithItsLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear()

    def forward(self, pair):
        return mse_loss(self.layer(pair[0]), pair[1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("window", [1, 3])
def test_a_model_compiled_to_graphs_trains_and_is_logged_as_a_plain_one(window):
    def train(wrap, folder):
        model, data = WithItsLoss().cuda(), [(pair, pair[1]) for pair in batches(7)]
        wrapped = wrap(model)
        options = {"device": "cuda", "gradient_accumulation_steps": window}
        trainer = trainer_for(wrapped, loss_fn=lambda loss, _: loss, **options)
        evaluator = trackhub.create_supervised_evaluator(wrapped, device="cuda")
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(data))
        trackhub.setup_common_training_handlers(trainer, to_save={"model": model}, output_path=f"{folder}-saved")
        with trackhub.setup_logging(trainer, log_every_iters=4, run_dir=folder):
            trainer.run(data, max_epochs=2)
        losses = trackhub.read_run(folder).scalars["training/loss"]
        assert (trainer.failure, list(losses.steps)) == (None, [4, 8, 12, 14])
        return [*losses.values, *weights(model)]

    compiled = train(partial(torch.compile, mode="reduce-overhead"), "compiled")
    assert compiled == pytest.approx(train(lambda model: model, "plain"), rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_histogram_is_counted_without_waiting_as_on_the_host(dtype):
    values = (torch.randn(5_000, generator=torch.Generator().manual_seed(0)) * 50).to(dtype)
    on_gpu = values.cuda()
    with trackhub.HubLogger(run_dir="run") as logger:
        logger.log_histogram("host", values, 1)
        with waiting_is_an_error():
            keep_the_stream_busy()
            logger.log_histogram("gpu", on_gpu, 1)
            on_gpu.zero_()
    (host,), (gpu,) = (trackhub.read_run("run").histograms[key] for key in ("host", "gpu"))
    assert (gpu.counts, gpu.edges) == (host.counts, pytest.approx(host.edges))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_images_are_copied_without_waiting_as_on_the_host(dtype):
    images = torch.rand(4, 3, 8, 8).to(dtype, memory_format=torch.channels_last)
    on_gpu = images.cuda()
    with trackhub.HubLogger(run_dir="run") as logger:
        logger.log_image("host", images, 1)
        with waiting_is_an_error():
            keep_the_stream_busy()
            logger.log_image("gpu", on_gpu, 1)
            on_gpu.zero_()
    first, second = Path("run/blobs").glob("*/image.png")
    assert first.read_bytes() == second.read_bytes()


def test_weights_and_gradients_are_logged_without_waiting():
    model = linear().cuda()
    trainer = trainer_for(model, device="cuda")
    with trackhub.HubLogger(run_dir="run") as logger:
        for handler in (trackhub.WeightsScalarHandler, trackhub.GradsHistHandler):
            logger.attach(trainer, handler(model), Events.ITERATION_COMPLETED)
        data = pinned(batches(3))
        with waiting_is_an_error():
            trainer.run(data)
    assert logged("weights_norm/weight")[-1] == pytest.approx(model.weight.norm().item())
    assert [sum(each.counts) for each in trackhub.read_run("run").histograms["grads/weight"]] == [3] * 3


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_every_collective_is_on_the_gpu_wherever_its_numbers_are(tmp_path, monkeypatch, backend):
    devices, reduce = [], torch.distributed.all_reduce
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda t, *rest: devices.append(t.device) or reduce(t, *rest))
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert distributed.all_reduce(math.pi) == math.pi
        assert distributed.all_reduce(torch.ones(2)).is_cpu
        on_gpu = torch.ones(2, device="cuda")
        with waiting_is_an_error():
            assert distributed.all_reduce(on_gpu).is_cuda
    finally:
        torch.distributed.destroy_process_group()
    assert devices == [on_gpu.device] * 3


def test_a_ranks_terms_of_the_mean_are_taken_without_waiting():
    loss = torch.full((1,), 0.5, device="cuda", dtype=torch.bfloat16)
    with waiting_is_an_error():
        terms = Terms({"loss": loss, "tokens": 2**31 + 1})
        loss.zero_()
    assert terms.wait() == {"loss": 0.5, "tokens": 2**31 + 1}


ON_THE_LAST_GPU = """
import threading, torch, trackhub
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from trackhub.checkpoints import shard_files

last, strays = torch.cuda.device_count() - 1, []
torch.cuda.set_device(last)

def only_on_the_main_thread(name):
    def call(*args, original=getattr(torch.cuda, name), **kwargs):
        if threading.current_thread() is not threading.main_thread():
            strays.append(name)
        return original(*args, **kwargs)
    setattr(torch.cuda, name, call)

for name in ("current_stream", "synchronize"):  # These mean GPU 0 there, which a machine with one GPU cannot show.
    only_on_the_main_thread(name)
torch.distributed.init_process_group("cpu:gloo,cuda:nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(2, 1).cuda()
trainer = trackhub.create_supervised_trainer(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss(), "cuda")
options = {"output_path": "saved", "background": True, "output_names": ["loss"], "log_every_iters": 1}
trackhub.setup_common_training_handlers(trainer, to_save={"model": model}, **options)
with trackhub.setup_logging(trainer) as logger:
    logger.attach(trainer, trackhub.WeightsHistHandler(model), trackhub.Events.EPOCH_COMPLETED)
    trainer.run([(torch.ones(1, 2), torch.ones(1, 1))] * 20)

shards = {"weight": distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])}
group, written = torch.distributed.new_group(backend="gloo"), []
writer = threading.Thread(target=lambda: written.extend(shard_files.write_shards(logger.run_dir / "s", shards, group)))
writer.start()
writer.join()
torch.distributed.destroy_process_group()
print(strays, len(written), [index for index in range(last) if torch._C._cuda_hasPrimaryContext(index)])
"""


def test_no_background_thread_makes_a_context_on_gpu_0():
    job = run_script(ON_THE_LAST_GPU, timeout=120)
    assert (job.returncode, job.stdout.splitlines()[-1:]) == (0, ["[] 1 []"]), job.stderr
