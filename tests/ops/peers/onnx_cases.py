"""Prints as JSON the node cases of the `onnx` package that are a single op on stepscope's types."""

import json
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

DTYPES = {
    "bool": "bool",
    "uint8": "u8",
    "int32": "i32",
    "int64": "i64",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
}


def encode(value):
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if not isinstance(value, (np.ndarray, np.generic)) or value.dtype.name not in DTYPES:
        raise TypeError
    values = [str(x) for x in value.astype(np.float64).flatten().tolist()]
    return {"dtype": DTYPES[value.dtype.name], "shape": value.shape, "values": values}


def attribute(proto):
    value = onnx.helper.get_attribute_value(proto)
    return value.decode() if isinstance(value, bytes) else value


def describe(case):
    (node,), (inputs, outputs) = case.model.graph.node, case.data_sets[0]
    given = dict(zip((x.name for x in case.model.graph.input), inputs, strict=True))
    return {
        "name": case.name,
        "op": node.op_type,
        "attributes": {proto.name: attribute(proto) for proto in node.attribute},
        "inputs": [encode(given[name]) if name else None for name in node.input],
        "outputs": [encode(x) for x in outputs],
    }


def main():
    warnings.simplefilter("ignore")
    np.random.seed(0)
    ops = set(sys.argv[1:])
    for case in collect_testcases(None):
        nodes = case.model.graph.node
        if len(nodes) == 1 and nodes[0].op_type in ops and "_expanded" not in case.name:
            try:
                print(json.dumps(describe(case)))
            except TypeError:
                continue


if __name__ == "__main__":
    main()
