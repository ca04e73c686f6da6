"""Stands in for CUDA as far as this: tensors on it compute on the CPU, but refuse to mix with those that are not."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map_only

GPU = torch.device("cuda")
CROSSING = {torch.Tensor.__getitem__, torch.Tensor.__setitem__, torch.Tensor.copy_, torch.Tensor.view_as}


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def moved(result, is_on_gpu):
    return tree_map_only(torch.Tensor, lambda t: t.as_subclass(OnGpu if is_on_gpu else torch.Tensor), result)


def names_gpu(value):
    return isinstance(value, OnGpu) or (isinstance(value, str | torch.device) and str(value) == "cuda")


class PretendedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.used = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [value for value in tree_flatten((args, kwargs))[0] if isinstance(value, torch.Tensor)]
        is_on_gpu = any(isinstance(tensor, OnGpu) for tensor in tensors)
        if function == torch.Tensor.device.__get__ and is_on_gpu:
            return GPU
        if function is torch.Tensor.to and isinstance(args[1], torch.Tensor | str | torch.device):
            return moved(
                args[0].to(args[1].dtype) if isinstance(args[1], torch.Tensor) else args[0], names_gpu(args[1])
            )
        if function is torch.Tensor.cpu or "device" in kwargs:
            is_on_gpu = names_gpu(kwargs.pop("device", None))
        elif is_on_gpu:
            self.used.add(function.__name__)
            assert function is not torch.Tensor.numpy or kwargs.get("force"), "a GPU's tensor is no array"
            strays = [tensor for tensor in tensors if not isinstance(tensor, OnGpu) and tensor.ndim]
            assert not strays or function in CROSSING, f"{function.__name__} mixes devices"
            assert function is not torch.Tensor.__getitem__ or isinstance(args[0], OnGpu), "a GPU's index"
        result = function(*args, **kwargs)
        return moved(result, True) if is_on_gpu else moved(result, False) if function is torch.Tensor.cpu else result
