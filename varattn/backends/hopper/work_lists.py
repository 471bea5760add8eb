"""The two work lists of csrc/cuda/hopper/work_list.cuh, made on the GPU and kept for a plan."""

import itertools
from ctypes import Structure, c_int, c_void_p

import torch
from torch import Tensor

from varattn import internals
from varattn.backends import gpu as shared
from varattn.backends.call import Call, Memo
from varattn.backends.cuda.driver import Gpu
from varattn.backends.hopper.loading import loaded
from varattn.backends.hopper.variants import ListMaker, item_tokens
from varattn.backends.params import Params

_THREADS = 512
_RUN_TILES = (16, 4)  # of queries and of keys; a longer run shares more, and ends less evenly


class _Axis(Structure):
    _fields_ = (("list", c_void_p), ("tile_tokens", c_int), ("run_tiles", c_int))


class _Arguments(Structure):
    _fields_ = (("p", Params), ("axes", _Axis * 2))


class WorkLists:
    """Gives the lists of queries and of keys, for calls with one call's shapes."""

    def __init__(self, gpu: Gpu, call: Call) -> None:
        self._gpu, self._kernel = gpu, loaded(gpu, ListMaker(call.is_forest))
        self._tile_tokens = item_tokens(call.q.shape[2], call.group)
        tokens, boundaries = (call.q.shape[0], call.k.shape[0]), call.cu_q.numel()
        sides = list(zip(tokens, self._tile_tokens, strict=True))
        self._shape = (*sides, boundaries, call.left, call.right)
        self._words = [2 + 2 * (count // tile + boundaries + 1) for count, tile in sides]
        # How many blocks each axis has work for.
        self.blocks = [min(shared.programs(*x, call), gpu.multiprocessors) for x in sides]

    def __call__(self, call: Call, params: Params, stream: int, memo: Memo | None) -> list[Tensor]:
        """With no memo, they are made anew. An edit that the memo misses only slows the kernels."""
        if memo is None:
            return self._make(call, params, stream)
        # A list holds a counter, so one stream alone may use it. A graph must make its own.
        key = (self._shape, stream, self._gpu.capture_on(stream))
        edits = internals.edit_count(call.cu_q, call.cu_k, call.used_q, call.used_k, call.parents)
        kept = memo.get(key)
        if kept is None or kept[0] != edits:
            kept = memo[key] = edits, self._make(call, params, stream)
        return kept[1]

    def _make(self, call: Call, params: Params, stream: int) -> list[Tensor]:
        lists = [call.q.new_empty(words, dtype=torch.int32) for words in self._words]
        axes = zip((x.data_ptr() for x in lists), self._tile_tokens, _RUN_TILES, strict=True)
        arguments = _Arguments(params, tuple(itertools.starmap(_Axis, axes)))
        self._gpu.launch(self._kernel, (1, len(lists)), _THREADS, stream, arguments)
        return lists
