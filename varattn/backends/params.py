"""The structs of csrc/params.h, which the C++ and CUDA kernels take."""

from ctypes import Structure, c_float, c_int, c_longlong, c_uint, c_void_p

import torch
from torch import Tensor

from varattn.backends import dropout
from varattn.backends.call import Call

_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Rows(Structure):
    _fields_ = (("data", c_void_p), *_fields(c_longlong, "token_stride head_stride"))


class Side(Structure):
    _fields_ = (*_fields(c_void_p, "cu used"), ("tokens", c_int))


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
        *_fields(c_void_p, "dlse delta"),
    )


def params_of(
    call: Call, stats: Tensor, rows: dict[str, Tensor], arrays: dict[str, Tensor | None]
) -> Params:
    """`rows` and `arrays` go to the fields of their names. The result keeps every tensor alive."""
    cu_q, used_q = _int32(call.cu_q), _int32(call.used_q)
    cu_k = cu_q if call.cu_k is call.cu_q else _int32(call.cu_k)
    used_k = _int32(call.used_k)
    queries, heads, head_size = rows["q"].shape
    keys, kv_heads, value_size = rows["v"].shape
    row_max = stats.data_ptr()
    params = Params(
        dtype=_DTYPE_CODES[call.q.dtype],
        sequences=call.cu_q.shape[0] - 1,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        head_size=head_size,
        value_size=value_size,
        queries=(_address(cu_q), _address(used_q), queries),
        keys=(_address(cu_k), _address(used_k), keys),
        left=call.left,
        right=call.right,
        scale=call.scale,
        softcap=call.softcap,
        slopes=_address(call.slopes),
        slopes_stride=0 if call.slopes is None else call.slopes.stride(0),
        sinks=_address(call.sinks),
        seed=_address(call.seed),
        drop_below=dropout.threshold(call.dropout_p),
        kept_scale=1 / (1 - call.dropout_p),
        row_max=row_max,
        log_sum=row_max + stats.nbytes // 2,
        **{name: (x.data_ptr(), *x.stride()[:2]) for name, x in rows.items()},
        **{name: _address(x) for name, x in arrays.items()},
    )
    params.tensors = (call, stats, rows, arrays, cu_q, used_q, cu_k, used_k)
    return params


def _int32(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.to(torch.int32).contiguous()


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
