"""`Tensor`, and its ways in and out: numpy and DLPack."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from modelport.compat.triton_python_backend_utils._errors import TritonModelException, as_text
from modelport.compat.triton_python_backend_utils._types import TYPE_NUMBERS
from modelport.core import tensor as core
from modelport.core.tensor import BF16, DATATYPES, Array

_CPU = (1, 0)  # DLPack's device type and number


class Tensor:
    """A named array. As in Triton, it shares its memory, and a model may write into its inputs."""

    __slots__ = ("_array", "_name", "_on_gpu")

    def __init__(self, name: str, array: Array) -> None:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"tensor `{name}` needs a numpy array, not a {type(array).__name__}")
        if array.dtype not in DATATYPES and core.datatype_of(array.dtype) is None:
            raise TritonModelException(
                f"tensor `{name}` has numpy type {array.dtype}, which is not supported"
            )
        self._name = name if type(name) is str else as_text(name)
        self._array = array
        self._on_gpu: Any = None  # a torch tensor; `_array` then gives only its type and shape

    @classmethod
    def _from_core(cls, tensor: core.Tensor) -> Tensor:
        made = cls.__new__(cls)
        made._name, made._array, made._on_gpu = tensor.name, core.to_array(tensor), None
        return made

    def _to_core(self) -> core.Tensor:
        if self._on_gpu is not None:
            return core.from_array(self._name, _from_torch(self._on_gpu.cpu()))
        return core.from_array(self._name, self._array)

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return TYPE_NUMBERS[str(core.datatype_of(self._array.dtype))]

    def is_cpu(self) -> bool:
        return self._on_gpu is None

    def as_numpy(self) -> Array:
        if self._on_gpu is not None:
            raise TritonModelException(f"tensor `{self._name}` is on a GPU; use to_dlpack()")
        if self._array.dtype.kind != "V":
            return self._array
        try:
            import ml_dtypes
        except ImportError:
            raise TritonModelException(
                f"tensor `{self._name}` is BF16, which numpy lacks; "
                "use to_dlpack(), or install ml_dtypes"
            ) from None
        array: Array = self._array.view(np.uint16).view(ml_dtypes.bfloat16)
        return array

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        if self._on_gpu is not None:
            return self._on_gpu.__dlpack__(stream=stream, **options)
        datatype = core.datatype_of(self._array.dtype)
        if datatype == "BYTES":
            raise TritonModelException("DLPack cannot carry a tensor of strings")
        if datatype == "BF16":
            import torch

            bits = torch.from_numpy(self._array.view(np.int16))
            return bits.view(torch.bfloat16).__dlpack__(**options)
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        device: tuple[int, int] = _CPU if self._on_gpu is None else self._on_gpu.__dlpack_device__()
        return device

    @staticmethod
    def from_dlpack(name: str, source: Any) -> Tensor:
        """Make a tensor of a DLPack capsule, or of an object that gives one."""
        capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
        head = _DLTensorHead.of(capsule)
        if head.device_type == _CPU[0] and head.type_code != _DLTensorHead.BFLOAT:
            return Tensor(name, np.from_dlpack(_Capsule(capsule)))
        import torch  # numpy reads neither GPU memory nor bfloat16

        value = torch.from_dlpack(capsule)
        if value.device.type == "cpu":
            return Tensor(name, _from_torch(value))
        element = _from_torch(torch.zeros((), dtype=value.dtype))
        tensor = Tensor(name, np.broadcast_to(element, tuple(value.shape)))
        tensor._on_gpu = value
        return tensor


def _from_torch(value: Any) -> Any:
    import torch

    is_bf16 = value.dtype == torch.bfloat16
    return value.view(torch.int16).numpy().view(BF16) if is_bf16 else value.numpy()


class _Capsule:
    """A DLPack capsule in an object, since numpy takes only objects that give one."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, *_: Any, **__: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU


class _DLTensorHead(ctypes.Structure):
    """The start of DLPack's `DLTensor`. It is read first, because a capsule can be used once."""

    BFLOAT = 4
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )

    @classmethod
    def of(cls, capsule: object) -> _DLTensorHead:
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        get_pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
        try:
            return cls.from_address(get_pointer(capsule, b"dltensor"))
        except ValueError:
            raise TritonModelException(
                "expected a DLPack tensor that has not been used yet"
            ) from None
