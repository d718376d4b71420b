"""Changed copies of GGUF files, read and written by the gguf package."""

import gguf
import numpy as np

from tests.tiny import ABSENT

_INT = gguf.GGUFValueType.UINT32


def tensors_of(path):
    """Each tensor's array and type. A quantized one is uint8, with the bytes of a row last."""
    return {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}


def rewrite(source, target, keys=None, tensors=None, **splitting):
    """Copies a file with some keys and tensors replaced, added or `ABSENT`. A tensor is an array, or one and a type."""
    fields = {name: field for name, field in gguf.GGUFReader(source).fields.items() if not name.startswith("GGUF.")}
    values = {name: field.contents() for name, field in fields.items()} | (keys or {})
    stored = tensors_of(source) | (tensors or {})
    target.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"), **splitting)
    for name, value in values.items():
        if value is not ABSENT:
            usual = _INT if type(value) is int else gguf.GGUFValueType.get_type(value)
            kinds = [usual] if name in (keys or {}) else fields[name].types  # of a list, and of its entries
            writer.add_key_value(name, value, *kinds[:2])
    for name, tensor in stored.items():
        if tensor is not ABSENT:
            array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def in_q8(path):
    """The FP16 matrices of a file in Q8_0, as `rewrite` takes them, and their values in FP32."""
    kind = gguf.GGMLQuantizationType.Q8_0
    plain = {name: x for name, (x, _) in tensors_of(path).items() if x.dtype == np.float16 and x.shape[-1] % 32 == 0}
    packed = {name: (gguf.quantize(x.astype(np.float32), kind), kind) for name, x in plain.items()}
    return packed, {name: gguf.dequantize(*tensor) for name, tensor in packed.items()}
