"""Time whole PyTorch networks beside torch.compile, ONNX Runtime and OpenVINO, where installed."""

import argparse
import dataclasses
import json
import sys
from importlib.util import find_spec

from tvm_ops.problem import arguments


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NETWORK",
        help="dynunet, deepbet, unet, mednext, segresnet, vnet or r3d (default: all)",
    )
    parser.add_argument("--train", action="store_true", help="time a forward and a backward pass")
    parser.add_argument(
        "--peers",
        nargs="*",
        metavar="PEER",
        help="eager, channels_last, compile, onnxruntime or openvino (default: all)",
    )
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each (default: 5)")
    parser.add_argument("--threads", type=int, help="default: PyTorch's")
    parser.add_argument(
        "--memory", action="store_true", help="also find each one's peak memory, in a new process"
    )
    parser.add_argument(
        "--warm", action="store_true", help="leave out the first scans, which compile every kernel afresh"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> None:
    if not find_spec("torch"):
        raise ImportError("the network benchmark needs PyTorch: pip install 'tvm-ops[torch]'")
    import torch

    from tvm_ops.bench.first_scans import first_scans
    from tvm_ops.bench.network_zoo import NETWORKS
    from tvm_ops.bench.networks import RUNNERS, measure, why_not
    from tvm_ops.machine.detection import cpu_name, host_machine

    names = [arguments.one_of("NETWORK", name, NETWORKS) for name in args.names or NETWORKS]
    peers = [
        arguments.one_of("--peers", peer, RUNNERS) for peer in (RUNNERS if args.peers is None else args.peers)
    ]
    rounds = arguments.integer("--rounds", args.rounds)
    if args.threads is not None:
        torch.set_num_threads(arguments.integer("--threads", args.threads))
    table, results = sys.stderr if args.json else sys.stdout, []
    print(f"{cpu_name()}, {host_machine().isa}, {torch.get_num_threads()} threads", file=table)
    for name in names:
        if not find_spec(package := NETWORKS[name][0]):
            if args.names:
                raise ImportError(f"{name} needs a package: pip install {package}")
            print(f"\n{name} is left out: pip install {package}", file=table)
            continue
        reasons = {runner: why_not(runner, name, args.train) for runner in ("tvm_ops", *peers)}
        found = measure(
            name, args.train, [each for each in reasons if not reasons[each]], rounds, args.memory
        )
        print(f"\n{name:<14}       ms  over ours  first run (s)    error  peak MB", file=table)
        for row in found:
            times = f"{row.ms:9.1f}{row.ms / found[0].ms:10.2f}x{row.first_run_seconds:15.1f}"
            peak = f"{row.peak_mb:9.0f}" if row.peak_mb else ""
            print(f"{row.runner:<14}{times}{row.error:9.1e}{peak}", file=table, flush=True)
        for runner in filter(reasons.get, reasons):
            print(f"{runner:<14}left out: {reasons[runner]}", file=table)
        scans = {} if args.train or args.warm else first_scans(name)
        if scans:
            print("new process     cold (s)  first (s)  new size (s)  peak MB", file=table)
        for runner, each in scans.items():
            times = f"{each.cold_seconds:10.2f}{each.first_seconds:11.2f}{each.new_size_seconds:14.2f}"
            print(f"{runner:<14}{times}{each.peak_mb:9.0f}", file=table, flush=True)
        results += [dataclasses.replace(row, scans=scans.get(row.runner)) for row in found]
    if args.json:
        print(json.dumps(results, default=dataclasses.asdict, indent=1))
