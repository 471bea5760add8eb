"""Takes the place of the module varattn._cpu, and sends each call to runner.cpp."""

import ctypes
import shlex
import struct
import subprocess

import torch

from tools.gpusim.memory import Footprint


class Runner:
    __spec__ = None

    def __init__(self, command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(shlex.split(command), **pipes)
        self.names = self.process.stdout.readline().decode().split()

    def instruction_sets(self):
        return self.names

    def run(self, params, backward, name, threads, allocate):
        footprints = _footprints(params)
        words = list(enumerate(memoryview(bytes(params)).cast("Q")))
        fields = [(8 * i, word) for i, word in words if word in footprints]
        message = [bytes(params), _numbers(self.names.index(name), backward, threads, len(fields))]
        sent, pieces = [], []
        for field, address in fields:
            message.append(_numbers(field, sent.index(address) if address in sent else -1))
            if address not in sent:
                own = _pieces(footprints[address])
                message.append(_numbers(footprints[address].stop - address, len(own)))
                message += [_numbers(at - address, n) + ctypes.string_at(at, n) for at, n in own]
                pieces += own
            sent.append(address)
        self.process.stdin.write(b"".join(message))
        self.process.stdin.flush()
        for at, size in pieces:
            answer = self.process.stdout.read(size)
            if len(answer) < size:
                raise RuntimeError(f"the runner ended with {self.process.wait()}")
            ctypes.memmove(at, answer, size)


def _footprints(params):
    """By address. Of two tensors that start together, the one that reaches further."""
    tensors = [*params.tensors, *params.tensors[2]]  # and each half of the statistics
    found = [Footprint(x) for x in tensors if torch.is_tensor(x) and x.numel()]
    return {x.start: x for x in sorted(found, key=lambda x: x.stop)}


def _pieces(footprint):
    """The whole span, or where the rows lie very far apart, each row."""
    span = footprint.stop - footprint.start
    if span < 2**28:
        return [(footprint.start, span)]
    stride, count = footprint.dims[0]
    return [(footprint.start + i * stride, span - (count - 1) * stride) for i in range(count)]


def _numbers(*values):
    return struct.pack(f"{len(values)}q", *values)
