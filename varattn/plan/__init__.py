"""`Plan`: all that depends on the batch and not on the layer."""

from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import matmul

from varattn import backends, ops, tracing
from varattn.backends.boundaries import may_read
from varattn.backends.call import INDEX_FIELDS, Batch, Call, Memo, check_batch_sizes
from varattn.backends.launch import AnyLaunch, LaunchWithMemo, layout, make_ready, ready
from varattn.plan import dispatched
from varattn.plan.boundaries import CheckedBoundaries
from varattn.plan.checks import NO_WINDOW
from varattn.plan.describe import autocast, describe_batch, describe_call, draw_seed


class Plan:
    """A packed batch's boundaries and mask, checked once and then called for every layer.

    `Plan(cu_seqlens, ...)(q, k, v, ...)` gives the bits of `varlen_attention`, whose arguments it
    splits in two. The first layer of each shape chooses the backend and its tiles. Later ones only
    allocate their results and launch.

    A plan keeps the boundary tensors themselves, and no copy, so an edit in place takes effect.
    Between a layer's two passes, an edit on the CPU does not reach the backward, and on a GPU one
    by a torch op makes it raise. It reads `VARATTN_BACKEND` and `VARATTN_CHECK` once, but at each
    call in compiled code or under a torch mode.
    """

    # Traced code leaves these to the op. A plan made there sets them at its first eager call.
    _settings: tuple[Any, ...] | None = None
    _boundaries: CheckedBoundaries | None = None
    _trusted = False  # see BatchPlan

    def __init__(
        self,
        cu_seqlens: Tensor,
        max_seqlen: int | Tensor | None = None,
        *,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_k: int | Tensor | None = None,
        seqused_q: Tensor | None = None,
        seqused_k: Tensor | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = NO_WINDOW,
        backend: str | None = None,
        parents: Tensor | None = None,
        bidirectional: Tensor | None = None,
        block_table: Tensor | None = None,
    ) -> None:
        self._batch = batch = describe_batch(
            cu_seqlens, max_seqlen, cu_seqlens_k, max_seqlen_k, seqused_q, seqused_k, causal,
            window_size, backend, parents, bidirectional, block_table,
        )  # fmt: skip
        if not tracing.needs_dispatcher(*batch[:INDEX_FIELDS]):
            self._read_environment()

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        softmax_scale: float | None = None,
        softcap: float = 0.0,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        dropout_p: float = 0.0,
        return_lse: bool = False,
    ) -> Any:
        """One layer's output (Tq, H, Dv), or `(out, lse)` with `return_lse`."""
        numbers = (softmax_scale, softcap, dropout_p, return_lse)
        ready_call = self._prepare(q, k, v, alibi_slopes, sinks, numbers)
        if ready_call is None:
            return dispatched.attend(self._batch, q, k, v, alibi_slopes, sinks, numbers)
        return ops.attend(*ready_call, return_lse)

    def _forward(self, ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        """The call as the forward of the caller's own Function."""
        numbers = (scale, 0.0, 0.0, False)
        ready_call = self._prepare(q, k, v, None, None, numbers)
        if ready_call is None:
            dispatched.leave_torch_func_to_eager()
            call = describe_call(self._batch, q, k, v, softmax_scale=scale)
            return ops.run_and_save(ctx, call, None)[0]
        return ops.run_and_save(ctx, *ready_call)[0]

    def _read_environment(self) -> tuple[Any, ...]:
        """Check the boundaries if they may be read, and set the plan's part of a launch's key."""
        batch = self._batch
        cu_q = batch.cu_q
        check_batch_sizes(batch)
        if may_read(cu_q) and not (cu_q.is_meta or self._trusted):
            self._boundaries = CheckedBoundaries(batch)
        self._has_more_indices = not (
            batch.cu_k is cu_q
            and batch.used_q is batch.used_k is batch.parents is None
            and batch.bidirectional is batch.block_table is None
        )
        # Building a device and its name would take longer than all of the checks above.
        self._device_type = "cuda" if cu_q.is_cuda else "cpu" if cu_q.is_cpu else cu_q.device.type
        self._memo: Memo = {}
        self._settings = (backends.default_name(), batch[INDEX_FIELDS:])
        return self._settings

    def _prepare(
        self, q: Any, k: Any, v: Any, slopes: Any, sinks: Any, numbers: tuple[Any, ...]
    ) -> tuple[Call, AnyLaunch] | None:
        """One layer's checked arguments and their launch; None if the dispatcher must run them."""
        batch = self._batch
        cu_q, indices = batch.cu_q, batch[:INDEX_FIELDS]
        if tracing.needs_dispatcher(q, k, v, slopes, sinks, *indices):
            return None
        if q is None or k is None or v is None or cu_q.is_meta:
            return None

        settings, inputs = self._settings or self._read_environment(), (q, k, v, sinks)
        if torch.is_autocast_enabled(self._device_type):
            q, k, v = autocast(self._device_type, q, k, v)
        # The key holds all that the checks look at, so a call whose key is known is valid. It
        # holds the numbers' types because False == 0.0, and only one of those is a softcap.
        scale, softcap, dropout_p, return_lse = numbers
        try:
            key: tuple[Any, ...] = (
                layout(q), layout(k), layout(v), cu_q.shape, cu_q.dtype, cu_q.device, settings,
                numbers, type(scale), type(softcap), type(dropout_p), type(return_lse),
                q.dtype is torch.float32 and matmul.fp32_precision,
            )  # fmt: skip
            if self._has_more_indices or slopes is not None or sinks is not None:
                for x in (*indices[1:], slopes, sinks):
                    key += (x,) if x is None else (x.shape, x.dtype, x.device, x.layout)
            launch = ready.get(key)
        except (RuntimeError, TypeError):
            # A tensor has no address, or a number is a list. The other route copes or says why.
            return None

        if launch is None:
            call = describe_call(batch, q, k, v, slopes, sinks, *numbers)
            launch = make_ready(key, call, default_backend=settings[0])
        else:
            seed = draw_seed(q.device) if dropout_p else None
            call = Call(q, k, v, *indices, slopes, sinks, seed, *launch.scalars)
        if self._boundaries is not None:
            call = self._boundaries.checked(call, inputs)
        return call, LaunchWithMemo(launch, self._memo) if launch.uses_a_memo else launch


class BatchPlan(Plan):
    """A plan from a Batch, whose fields can say more than `Plan`'s keywords.

    If its indices are `trusted` to be valid and to stay as they are, no layer reads them.
    """

    def __init__(self, batch: Batch, trusted: bool = False) -> None:
        self._batch, self._trusted = batch, trusted
        if not tracing.needs_dispatcher(*batch[:INDEX_FIELDS]):
            self._read_environment()

    @property
    def batch(self) -> Batch:
        return self._batch
