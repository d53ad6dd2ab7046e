"""Trains a small 3D encoder-decoder to denoise a T1 scan, with nothing but NumPy and tvm_ops.

It records the network's layers, tunes them, trains on the tuned kernels and saves a picture.
"""

import argparse
import itertools
import time
from pathlib import Path

import nibabel
import numpy as np
from matplotlib.figure import Figure

import tvm_ops

PATCH = 48
MARGIN = 8  # of a patch's output is dropped on each side when patches are joined
NOISE = 0.1  # of the scan's brightest value
LAYOUT = {"layout": "NDHWC"}
SAME = {"padding": 1, **LAYOUT}


class Network:
    """Predicts the noise in a patch. The decoder's input is the upsampled code plus a skip connection."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.parameters: dict[str, np.ndarray] = {}
        for name, (inputs, outputs) in {
            "stem": (1, 16), "encode": (16, 16), "middle": (16, 32), "decode": (16, 16), "head": (16, 1),
        }.items():  # fmt: skip
            self._add(name, rng.normal(0, (2 / 27 / inputs) ** 0.5, (outputs, inputs, 3, 3, 3)), outputs)
        self._add("up", rng.normal(0, 32**-0.5, (32, 16, 2, 2, 2)), 16)
        self.parameters["head"] *= 0.1
        # Filters that sum to zero see the noise from the start, rather than the brightness.
        self.parameters["stem"] -= self.parameters["stem"].mean(axis=(2, 3, 4), keepdims=True)

    def _add(self, name: str, weight: np.ndarray, outputs: int) -> None:
        self.parameters[name] = weight.astype(np.float32)
        self.parameters[f"{name}.bias"] = np.zeros(outputs, np.float32)

    def forward(self, x: np.ndarray) -> np.ndarray:
        parameters, self.inputs, self.outputs = self.parameters, {}, {}

        def conv(name: str, x: np.ndarray, activation: str | None = "relu") -> np.ndarray:
            y = tvm_ops.conv3d(x, parameters[name], parameters[f"{name}.bias"], activation=activation, **SAME)
            self.inputs[name], self.outputs[name] = x, y
            return y

        skip = conv("encode", conv("stem", x))
        pooled, self.indices = tvm_ops.max_pool3d(skip, 2, return_indices=True, **LAYOUT)
        joined = tvm_ops.deconv3d(
            conv("middle", pooled), parameters["up"], parameters["up.bias"], 2, **LAYOUT
        )
        joined += skip
        return conv("head", conv("decode", joined), activation=None)

    def backward(self, grad: np.ndarray) -> dict[str, np.ndarray]:
        """The gradient of each parameter, from that of the last forward pass's result."""
        grads = {}

        def conv(name: str, grad: np.ndarray) -> np.ndarray:
            if name != "head":
                grad *= self.outputs[name] > 0
            grad, grads[name], grads[f"{name}.bias"] = tvm_ops.conv3d_backward(
                grad, self.inputs[name], self.parameters[name], **SAME
            )
            return grad

        grad_joined = conv("decode", conv("head", grad))
        grad, grads["up"], grads["up.bias"] = tvm_ops.deconv3d_backward(
            grad_joined, self.outputs["middle"], self.parameters["up"], 2, **LAYOUT
        )
        grad_joined += tvm_ops.max_pool3d_backward(
            conv("middle", grad), self.outputs["encode"], 2, indices=self.indices, **LAYOUT
        )
        conv("stem", conv("encode", grad_joined))
        return grads


class Adam:
    def __init__(self, parameters: dict[str, np.ndarray]) -> None:
        self.parameters, self.steps = parameters, 0
        self.moments = {name: np.zeros((2, *value.shape), np.float32) for name, value in parameters.items()}

    def step(self, grads: dict[str, np.ndarray], rate: float) -> None:
        self.steps += 1
        rate *= (1 - 0.999**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        for name, grad in grads.items():
            mean, square = self.moments[name]
            mean += 0.1 * (grad - mean)
            square += 0.001 * (grad * grad - square)
            self.parameters[name] -= rate * mean / (np.sqrt(square) + 1e-8)


def load_scan(path: Path | None) -> np.ndarray:
    if path:
        image = nibabel.as_closest_canonical(nibabel.squeeze_image(nibabel.load(path)))
    else:
        from nilearn.datasets import load_mni152_template

        image = load_mni152_template(resolution=1)
    scan = np.nan_to_num(image.get_fdata(dtype=np.float32))
    if scan.ndim != 3 or min(scan.shape) < PATCH or scan.max() <= 0:
        raise SystemExit(
            f"expected a volume that is not blank, {PATCH} voxels a side or more; got {scan.shape}"
        )
    return scan / scan.max()


def patch_at(volume: np.ndarray, corner: tuple[int, ...], side: int = PATCH) -> np.ndarray:
    return volume[tuple(slice(start, start + side) for start in corner)]


def loss_and_grads(network: Network, scan: np.ndarray, rng: np.random.Generator) -> tuple[float, dict]:
    """On a random patch near the scan's centre, with fresh noise."""
    corner = tuple(rng.triangular(0, (side - PATCH + 1) / 2, side - PATCH + 1) for side in scan.shape)
    clean = patch_at(scan, tuple(map(int, corner)))[None, ..., None]
    noise = NOISE * rng.standard_normal(clean.shape, np.float32)
    error = network.forward(clean + noise) - noise
    return float(np.mean(error * error)), network.backward(error * (2 / error.size))


def train(network: Network, scan: np.ndarray, steps: int, rng: np.random.Generator) -> None:
    optimiser, losses, started = Adam(network.parameters), [], time.perf_counter()
    for step in range(1, steps + 1):
        loss, grads = loss_and_grads(network, scan, rng)
        optimiser.step(grads, 3e-3 * min(step / 20, 1, 2 * (1 - (step - 1) / steps)))
        losses.append(loss)
        if step in (1, steps) or step % 25 == 0:
            seconds = (time.perf_counter() - started) / len(losses)
            print(f"step {step:4}   loss {np.mean(losses):.5f}   {seconds * 1e3:.0f} ms a step", flush=True)
            losses, started = [], time.perf_counter()


def denoise(network: Network, noisy: np.ndarray) -> np.ndarray:
    """Patch by patch, so that it runs on the kernels that were tuned."""
    core = PATCH - 2 * MARGIN
    padded, result = np.pad(noisy, (MARGIN, PATCH), "reflect"), noisy.copy()
    for corner in itertools.product(*(range(0, side, core) for side in noisy.shape)):
        noise = network.forward(patch_at(padded, corner)[None, ..., None].copy())[0, ..., 0]
        part = patch_at(result, corner, core)
        part -= noise[tuple(slice(MARGIN, MARGIN + side) for side in part.shape)]
    return result


def save_slices(volumes: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(9, 9), layout="constrained")
    for column, (title, volume) in zip(figure.subplots(3, 3).T, volumes.items(), strict=True):
        column[0].set_title(title)
        for axis, panel in enumerate(column):
            panel.imshow(volume.take(volume.shape[axis] // 2, axis).T, "gray", vmin=0, vmax=1, origin="lower")
            panel.set_axis_off()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scan", type=Path, help="a NIfTI file (default: the MNI152 T1 that nilearn ships)")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--trials", type=int, default=4, help="candidates for each pass; 0 skips tuning")
    parser.add_argument("--output", type=Path, default=Path("build/demo"), help="a folder")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    scan, network = load_scan(args.scan), Network(rng)

    print(
        f"Loaded a scan of {' x '.join(map(str, scan.shape))} voxels. Compiling one training step...",
        flush=True,
    )
    with tvm_ops.record() as seen:
        loss_and_grads(network, scan, rng)
    seen.save(args.output / "layers.json")
    if args.trials:
        tvm_ops.tune(seen, seconds=1, trials=args.trials)
    train(network, scan, args.steps, rng)

    noisy = scan + NOISE * rng.standard_normal(scan.shape, np.float32)
    volumes = {"scan": scan}
    for name, volume in (("noisy", noisy), ("denoised", denoise(network, noisy))):
        title = f"{name}: PSNR {-10 * np.log10(np.mean((volume - scan) ** 2)):.1f} dB"
        volumes[title] = volume
        print(title)
    save_slices(volumes, args.output / "slices.png")
    print(f"Saved {args.output / 'slices.png'}")


if __name__ == "__main__":
    main()
