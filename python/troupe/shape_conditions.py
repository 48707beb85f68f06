"""An export follows one path through a module's code, and ONNX forgets for which shapes that holds."""

from typing import Any

import sympy

from troupe.errors import Refusal

Shapes = tuple[tuple[int, ...], ...]


class ShapeConditions:
    def __init__(self, program: Any, names: list[str]) -> None:
        self.names = names
        inputs = [
            node.meta["val"]
            for node in program.graph.nodes
            if node.name in program.graph_signature.user_inputs
        ]
        self.sizes = [
            [sympy.Integer(size) if isinstance(size, int) else size.node.expr for size in value.shape]
            for value in inputs
        ]
        symbols = {size for shape in self.sizes for size in shape if size.is_Symbol}
        environment = inputs[0].fake_mode.shape_env
        conditions = [guard.expr for guard in environment.guards]
        conditions += [claim.expr for claim in environment.deferred_runtime_asserts.get(None, [])]
        for symbol, bounds in program.range_constraints.items():
            # PyTorch assumes sizes of 2 or more for its own sake.
            conditions += [symbol >= bounds.lower] if bounds.lower > 2 else []
            conditions += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
        replaced = (condition.xreplace(environment.replacements) for condition in conditions)
        self.conditions = [condition for condition in replaced if condition.free_symbols & symbols]
        self.checked: set[Shapes] = set()

    def first_broken(self, shapes: Shapes) -> Any:
        """The library itself refuses other ranks and fixed sizes."""
        values = {
            size: sympy.Integer(max(given, 2) if axis == 0 else given)
            for sizes, shape in zip(self.sizes, shapes, strict=True)
            for axis, (size, given) in enumerate(zip(sizes, shape, strict=False))
            if size.is_Symbol
        }
        return next((one for one in self.conditions if one.xreplace(values) == sympy.false), None)

    def check(self, shapes: Shapes) -> None:
        if shapes not in self.checked and (broken := self.first_broken(shapes)) is not None:
            labels = {
                size: sympy.Symbol(f"{name}.shape[{axis}]", integer=True)
                for name, sizes in zip(self.names, self.sizes, strict=True)
                for axis, size in enumerate(sizes)
                if size.is_Symbol
            }
            raise Refusal(
                "the module's code depends on its inputs' shapes, and was exported for "
                f"{broken.xreplace(labels)}, "
                f"which does not hold for {dict(zip(self.names, shapes, strict=True))}"
            )
        self.checked.add(shapes)

    def longest_sequence(self, limit: int) -> int:
        """For inputs that are all [rows, tokens]."""
        lengths = range(2, limit + 1) if self.conditions else ()
        return next(
            (n - 1 for n in lengths if self.first_broken(((2, n),) * len(self.names)) is not None), limit
        )
