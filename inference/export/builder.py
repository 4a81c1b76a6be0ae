"""An ONNX graph, node by node. Weights go straight to the external data file, so none stays in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from inference.support.version import VERSION

OPSET, IR_VERSION = 23, 11
ALIGNMENT = 4096

Operand = str | Tensor | int | float | list[int]
"""The name of a value, a weight, or a constant: int64 or fp32 as it is an int or a float."""


@dataclass
class Builder:
    data: BinaryIO
    """The open external data file, which lies beside the graph."""
    graph: onnx.GraphProto = field(default_factory=lambda: onnx.GraphProto(name="chunk_run"))

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        name = f"initializer_{len(self.graph.initializer)}"
        if not isinstance(operand, Tensor):
            constant = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
            self.graph.initializer.append(numpy_helper.from_array(constant, name))
            return name
        self.data.write(bytes(-self.data.tell() % ALIGNMENT))
        weight = self.graph.initializer.add(
            name=name, dims=operand.shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL
        )
        values = operand.float().contiguous().numpy()
        place = {"location": Path(self.data.name).name, "offset": self.data.tell(), "length": values.nbytes}
        for key, value in place.items():
            weight.external_data.add(key=key, value=str(value))
        self.data.write(values.data)
        return name

    def several(self, kind: str, count: int, *operands: Operand, **attributes: Any) -> list[str]:
        """Add a node, and return the names of its results."""
        node = f"{kind}_{len(self.graph.node)}"
        results = [f"{node}.{index}" for index in range(count)]
        self.graph.node.append(helper.make_node(kind, list(map(self._name, operands)), results, node, **attributes))
        return results

    def __call__(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        return self.several(kind, 1, *operands, **attributes)[0]

    def input(self, name: str, sizes: Sequence[int | str], dtype: int = TensorProto.FLOAT) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, dtype, sizes))
        return name

    def output(self, name: str, sizes: Sequence[int | str], value: str) -> None:
        self.graph.node.append(helper.make_node("Identity", [value], [name], name))
        self.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, sizes))

    def serialised(self) -> bytes:
        model = helper.make_model(
            self.graph,
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="magiflow",
            producer_version=VERSION,
        )
        return model.SerializeToString()
