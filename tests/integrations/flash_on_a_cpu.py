import inspect
import types


def allow_flash_attention_2():
    """transformers' look for flash-attn finds a GPU. All else in it, and outside it, is as it was.

    Call it before transformers loads any model's code.
    """
    from transformers import utils

    look = inspect.unwrap(utils.import_utils.is_flash_attn_2_available)
    names = {**look.__globals__, "is_torch_cuda_available": lambda: True}
    with_a_gpu = types.FunctionType(look.__code__, names, argdefs=look.__defaults__)
    utils.is_flash_attn_2_available = utils.import_utils.is_flash_attn_2_available = with_a_gpu
