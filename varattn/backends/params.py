"""The structs of csrc/params.h, which the C++ and CUDA kernels take."""

from ctypes import Structure, c_float, c_int, c_longlong, c_uint, c_void_p

import torch
from torch import Tensor

from varattn.backends import decoding, dropout
from varattn.backends.call import Call

_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Rows(Structure):
    _fields_ = (("data", c_void_p), *_fields(c_longlong, "token_stride head_stride"))


class Side(Structure):
    _fields_ = (*_fields(c_void_p, "cu used"), ("tokens", c_int))


class Cache(Structure):
    _fields_ = (
        *_fields(c_void_p, "table slots"),
        *_fields(c_int, "columns page_size pages"),
        *_fields(c_longlong, "k_page_stride v_page_stride"),
    )


class Params(Structure):
    _fields_ = (
        *_fields(c_int, "dtype sequences kv_heads group head_size value_size"),
        *_fields(Side, "queries keys"),
        *_fields(c_int, "left right"),
        *_fields(c_float, "scale softcap"),
        ("slopes", c_void_p),
        ("slopes_stride", c_longlong),
        *_fields(c_void_p, "sinks seed"),
        ("drop_below", c_uint),
        ("kept_scale", c_float),
        *_fields(Rows, "q k v out"),
        *_fields(c_void_p, "lse row_max log_sum"),
        *_fields(Rows, "dout dq dk dv dk_sum dv_sum"),
        *_fields(c_void_p, "dlse delta parents bidirectional"),
        ("cache", Cache),
        *_fields(c_int, "decode_rows most_splits"),
        ("partials", Rows),
        ("late_error", c_void_p),
    )


class ParamsBuilder:
    """Builds the Params of calls that differ only in their tensors' addresses."""

    def __init__(self, decode_rows: int = 0, late_error: Tensor | None = None) -> None:
        self._decode_rows, self._late_error = decode_rows, late_error
        self._template: Params | None = None

    def __call__(
        self, call: Call, stats: Tensor, rows: dict[str, Tensor], arrays: dict[str, Tensor | None]
    ) -> Params:
        """`rows` and `arrays` go to the fields of their names. The result keeps them alive."""
        if self._template is None:
            self._template = _without_addresses(call, rows, self._decode_rows)
            if self._late_error is not None:
                self._template.late_error = self._late_error.data_ptr()
        params = Params.from_buffer_copy(self._template)
        for name, x in rows.items():
            getattr(params, name).data = x.data_ptr()
        arrays = {"slopes": call.slopes, "sinks": call.sinks, "seed": call.seed, **arrays}
        for name, array in arrays.items():
            if array is not None:
                setattr(params, name, array.data_ptr())
        params.row_max = row_max = stats.data_ptr()
        params.log_sum = row_max + stats.nbytes // 2

        # Boundaries that need converting are converted each time, as they may have been edited.
        cu_q = _int32(call.cu_q)
        cu_k = cu_q if call.cu_k is call.cu_q else _int32(call.cu_k)
        params.queries.cu, params.keys.cu = cu_q.data_ptr(), cu_k.data_ptr()
        params.tensors = [cu_q, cu_k, stats, *rows.values(), *arrays.values()]
        for side, used in ((params.queries, call.used_q), (params.keys, call.used_k)):
            if used is not None:
                params.tensors.append(used := _int32(used))
                side.used = used.data_ptr()
        if call.parents is not None:
            params.tensors.append(parents := _int32(call.parents))
            params.parents = parents.data_ptr()
        if call.bidirectional is not None:
            params.tensors.append(flags := call.bidirectional.contiguous())
            params.bidirectional = flags.data_ptr()
        if call.block_table is not None:
            params.tensors.append(table := _int32(call.block_table))
            params.cache.table = table.data_ptr() or params.queries.cu  # not null, even if empty
        if call.slots is not None:
            params.tensors.append(slots := _int32(call.slots))
            params.cache.slots = slots.data_ptr()
        return params


def _without_addresses(call: Call, rows: dict[str, Tensor], decode_rows: int) -> Params:
    (queries, heads, head_size), k, v = rows["q"].shape, rows["k"], rows["v"]
    (kv_heads, value_size), cache = v.shape[-2:], Cache()
    if call.block_table is not None:
        sizes = (call.block_table.shape[1], k.shape[1], k.shape[0])
        cache = Cache(None, None, *sizes, k.stride(0), v.stride(0))
    return Params(
        dtype=_DTYPE_CODES[call.q.dtype],
        sequences=call.cu_q.shape[0] - 1,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        head_size=head_size,
        value_size=value_size,
        queries=(None, None, queries),
        keys=(None, None, call.key_slots),
        left=call.left,
        right=call.right,
        scale=call.scale,
        softcap=call.softcap,
        slopes_stride=call.slopes_stride,
        drop_below=dropout.threshold(call.dropout_p),
        kept_scale=1 / (1 - call.dropout_p),
        cache=cache,
        decode_rows=decode_rows,
        most_splits=decoding.most_splits(call) if decode_rows else 0,
        **{name: (None, *x.stride()[-3:-1]) for name, x in rows.items()},
    )


def _int32(x: Tensor) -> Tensor:
    """Clamped first, or a bad index could wrap around to a good one."""
    return (x if x.dtype is torch.int32 else x.clamp(-(2**31), 2**31 - 1).int()).contiguous()
