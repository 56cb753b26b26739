"""Trains a 3-D U-Net and ConvNeXt-tiny from one seed: plain, patched and under torch.compile.

Prints each step time and how far the losses part, and fails if they do or if patching is no gain.
It needs a GPU and torchvision. The runs compile side by side. They then train in turn on an idle
host, since a step's time includes the host's.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from itertools import pairwise, product

import torch
import torch.nn.functional as F
from torch import nn

import tvm_softmax as ts
from tvm_softmax.bench.training import TRAINING
from tvm_softmax.support.files import write_text
from tvm_softmax.torch import native

WAYS, STEPS = ("torch", "patched", "compiled"), 100
# Of the first loss, for the mean of any ten steps.
MOST_GAP = 0.05


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256), classes=14):
        super().__init__()

        def block(given, made, stride=1):
            layers = []
            for convolution in nn.Conv3d(given, made, 3, stride, 1), nn.Conv3d(made, made, 3, 1, 1):
                layers += (
                    convolution,
                    nn.InstanceNorm3d(made, affine=True),
                    nn.LeakyReLU(0.01, True),
                )
            return nn.Sequential(*layers)

        pairs = list(pairwise(widths))
        self.first, self.last = block(1, widths[0]), nn.Conv3d(widths[0], classes, 1)
        self.down = nn.ModuleList(block(a, b, 2) for a, b in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairs[::-1])
        self.join = nn.ModuleList(block(2 * a, a) for a, _ in pairs[::-1])

    def forward(self, x):
        skips = [self.first(x)]
        for down in self.down:
            skips.append(down(skips[-1]))
        x = skips.pop()
        for up, join in zip(self.up, self.join, strict=True):
            x = join(torch.cat([skips.pop(), up(x)], 1))
        return self.last(x)


def unet(is_patched, device, size=128):
    """Labels smooth noise by its brightness, with the Dice loss of the benchmark."""

    def batch():
        coarse = torch.rand(2, 1, 8, 8, 8, device=device)
        field = F.interpolate(coarse, size, mode="trilinear")
        return field + 0.02 * torch.randn_like(field), (field[:, 0] * 14).long().clamp(max=13)

    dice = TRAINING["train-dice-3d"]
    return UNet(), dice.ours() if is_patched else partial(dice.torch, torch), batch


def convnext(images, is_patched, device, size=224):
    """Tells 100 coarse patterns apart, under noise."""
    from torchvision.models import convnext_tiny

    patterns = F.interpolate(torch.randn(100, 3, 2, 2, device=device), size)

    def batch():
        labels = torch.randint(100, [images], device=device)
        noisy = patterns[labels] + 2 * torch.randn(images, 3, size, size, device=device)
        return noisy.contiguous(memory_format=torch.channels_last), labels

    # Compiled code would draw other layers to drop.
    network = convnext_tiny(stochastic_depth_prob=0.0).to(memory_format=torch.channels_last)
    loss = nn.CrossEntropyLoss()
    if is_patched:
        ts.torch.patch(loss)
    return network, loss, batch


NETWORKS = {"unet": unet, "convnext": partial(convnext, 64), "convnext-128": partial(convnext, 128)}


def prepare(name, way):
    """Compiles all that a step needs, and keeps the run in this process for `train`."""
    global prepared
    torch.manual_seed(0)
    network, loss_of, batch = NETWORKS[name](way == "patched", "cuda")
    if way == "patched":
        ts.torch.patch(network)
        native.build.advance(wait=True)
    optimizer = torch.optim.AdamW(network.cuda().parameters(), 2e-4, fused=True)

    def forward(x, labels):
        with torch.autocast("cuda", torch.bfloat16):
            return loss_of(network(x), labels)

    forward = torch.compile(forward) if way == "compiled" else forward
    forward(*batch()).backward()
    torch.cuda.empty_cache()
    prepared = forward, optimizer, batch


def train():
    """Each step's loss, the median step's milliseconds, and the peak GiB."""
    (forward, optimizer, batch), losses, events = prepared, [], []
    torch.manual_seed(1)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(STEPS):
        inputs, (start, end) = batch(), (torch.cuda.Event(enable_timing=True) for _ in "se")
        start.record()
        optimizer.zero_grad()
        loss = forward(*inputs)
        loss.backward()
        optimizer.step()
        end.record()
        losses.append(loss.detach())
        events.append((start, end))
    torch.cuda.synchronize()
    time = statistics.median(start.elapsed_time(end) for start, end in events)
    losses, peak = torch.stack(losses).tolist(), torch.cuda.max_memory_allocated() / 2**30
    torch.cuda.empty_cache()
    return losses, time, peak


def trained(networks):
    """What `train` gives for each way and network."""
    spawning = multiprocessing.get_context("spawn")
    with ExitStack() as owner:
        processes = {
            job: owner.enter_context(ProcessPoolExecutor(1, spawning))
            for job in product(WAYS, networks)
        }
        for each in [own.submit(prepare, name, way) for (way, name), own in processes.items()]:
            each.result()
        return {job: own.submit(train).result() for job, own in processes.items()}


def gap(first, second):
    differences = torch.tensor(first) - torch.tensor(second)
    return float(differences.unfold(0, 10, 1).mean(1).abs().max()) / first[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=[*NETWORKS])
    parser.add_argument("--json", help="save the results")
    arguments, found = parser.parse_args(), []
    if not torch.cuda.is_available():
        parser.error("training needs a GPU, and torch found none")
    runs = trained(arguments.networks)
    for (way, name), (losses, time, peak) in runs.items():
        right, usual, _ = runs["torch", name]
        figures = {"milliseconds": time, "of_torch": time / usual, "peak_gib": peak}
        figures |= {"first_loss": losses[0], "last_loss": losses[-1], "gap": gap(right, losses)}
        found.append({"network": name, "way": way} | {k: round(v, 5) for k, v in figures.items()})
        print(found[-1])
    if arguments.json:
        head = {"format": "tvm-softmax-trained", "version": 1, "gpu": torch.cuda.get_device_name()}
        stored = head | {"versions": {"torch": version("torch")}, "runs": found}
        write_text(arguments.json, json.dumps(stored) + "\n")
    patched = [run for run in found if run["way"] == "patched"]
    faults = [f"{r['network']}: the losses part" for r in patched if r["gap"] > MOST_GAP]
    faults += [f"{r['network']}: patching is no gain" for r in patched if r["of_torch"] >= 1]
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main())
