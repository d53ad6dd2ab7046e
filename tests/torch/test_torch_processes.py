"""Optimised models in other processes, and through record, tune and export."""

import textwrap

PRELUDE = """
import torch
from torch import nn
from tvm_ops.torch import optimize, report
torch.manual_seed(0)
conv = lambda: nn.Conv3d(4, 4, 3, padding=1)
model = nn.Sequential(conv(), nn.InstanceNorm3d(4, affine=True), nn.LeakyReLU(0.1), conv())
x = torch.randn(4, 4, 4, 6, 6)
close = lambda got, want: torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
"""


def test_too_old_a_pytorch_is_named(python, tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.3.1+cpu'")
    done = python("""
        try:
            import tvm_ops.torch
        except ImportError as error:
            print(error)
    """)
    assert done.stdout == "tvm_ops.torch needs PyTorch 2.4 or later, not 2.3.1+cpu\n"


def test_forked_data_loader_workers(python):
    script = """
    fast, unused = optimize(model), optimize(model)
    torch.set_grad_enabled(False)
    fast(x[:2])

    def collate(items):
        results = [each(torch.stack(items)) for each in (fast, unused)]
        assert all(row.kernel for row in report(unused))
        return results

    forked = {"num_workers": 2, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(x, 2, collate_fn=collate, **forked)
    for results, items in zip(loader, x.split(2), strict=True):
        close(results, [model(items)] * 2)
    """
    python(PRELUDE + textwrap.dedent(script))


def test_distributed_gradients_equal_one_process_s(python):
    script = """
    import pathlib

    def work(rank, store):
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        shared = nn.parallel.DistributedDataParallel(optimize(model))
        for _ in range(2):
            shared.zero_grad()
            shared(x.split(2)[rank]).square().mean().backward()
        ours = [row.operation for row in report(shared) if row.backward_ms]
        assert ours == ["conv3d", "instance_norm", "leaky_relu", "conv3d"]
        torch.save([each.grad for each in model.parameters()], f"grads{rank}.pt")
        torch.distributed.destroy_process_group()

    store = pathlib.Path("store").absolute().as_uri()
    torch.multiprocessing.start_processes(work, (store,), 2, start_method="fork")
    model(x).square().mean().backward()
    for rank in range(2):
        close(torch.load(f"grads{rank}.pt"), [each.grad for each in model.parameters()])
    """
    python(PRELUDE + textwrap.dedent(script), GLOO_SOCKET_IFNAME="lo")


def test_a_recorded_model_is_tuned_exported_and_run_from_its_bundle(python):
    script = """
    torch.set_grad_enabled(False)
    with tvm_ops.record() as seen:
        optimize(model)(x[:2])
    seen.save("model.json")
    tvm_ops.tune(list(seen)[:1], trials=1, again=True, records="records.jsonl")
    assert '"conv"' in open("records.jsonl").read()
    tvm_ops.export("model.json", "libmodel.so", isa="generic")
    tvm_ops.load_bundle("libmodel.so", strict=True)
    close(optimize(model)(x[:2]), model(x[:2]))
    """
    python(PRELUDE + textwrap.dedent(script))


def test_after_pytorchs_own_threads_and_with_little_address_space(python):
    python("""
        import mmap, os, psutil, resource, signal, torch
        vars(mmap).pop("MADV_HUGEPAGE", None)  # as in conda-forge's Python
        torch.set_num_threads(2)
        tvm_ops.set_num_threads(2)
        x, weight = torch.ones(1, 16, 16, 16, 16).exp().log().round(), torch.ones(16, 16, 1, 1, 1)
        if not os.fork():
            signal.alarm(120)
            os._exit(not (tvm_ops.conv3d(x, weight, layout="NDHWC") == 16).all())
        assert os.wait()[1] == 0

        from tvm_ops.torch.runtime import arena
        cap = psutil.Process().memory_info().vms + (900 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        assert [arena.allocate(size).size for size in (1 << 20, 500 << 20)] == [1 << 20, 500 << 20]
    """)
