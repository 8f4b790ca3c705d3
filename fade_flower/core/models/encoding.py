"""From recorded calls to a program."""

import math
from itertools import count
from typing import Any

import torch
from pydantic import JsonValue
from torch import Tensor

from fade_flower.core.models.program import NAMED, Program, Step
from fade_flower.core.models.recording import BATCH, Call, CannotCut

# Unlike `view`, `reshape` also takes channels-last tensors.
SAFER = {"torch.Tensor.view": "torch.Tensor.reshape"}


class Encoder:
    """Numbers the values of one layer, and collects its steps."""

    def __init__(self, inputs: Tensor, paths: dict[int, str]) -> None:
        """Begin a layer's program.

        `paths` names the model's parameters and buffers, by their ids.
        """
        self.paths, self.numbers, self.fresh = paths, {id(inputs): 0}, count(1)
        self.steps: list[Step] = []

    def add(self, call: Call) -> None:
        try:
            arguments = [self.encoded(each) for each in call.arguments]
            keywords = {name: self.encoded(each) for name, each in call.keywords.items()}
        except TypeError as error:
            raise CannotCut(f"{call.place} gives {call.name} {error}") from None
        numbers = [self._number(tensor) for tensor in call.outputs]
        output = numbers[0] if isinstance(call.output, Tensor) else numbers
        keeps_type = not any(isinstance(each, torch.dtype) for each in call.arguments)
        name = SAFER.get(call.name, call.name) if keeps_type else call.name
        if name == "torch.Tensor.reshape" and _flattens(call):
            # Without the width that `view(-1, 400)` spells out, a slice of the channels fits too.
            name, arguments, keywords = "torch.Tensor.flatten", [arguments[0], 1], {}
        self.steps.append(Step(name, call.module is not None, arguments, keywords, output))

    def apply(self, method: str, tensor: Tensor, *arguments: JsonValue) -> None:
        """Add a step that calls a method of the tensor.

        Later steps find the result where they look for this tensor.
        """
        given = [self.encoded(tensor), *arguments]
        self.steps.append(Step(f"torch.Tensor.{method}", False, given, {}, self._number(tensor)))

    def program(self, result: Tensor) -> Program:
        return Program(tuple(self.steps), self.numbers[id(result)])

    def _number(self, tensor: Tensor) -> int:
        self.numbers[id(tensor)] = number = next(self.fresh)
        return number

    def encoded(self, argument: Any) -> JsonValue:
        match argument:
            case Tensor() if id(argument) in self.numbers:
                return {"value": self.numbers[id(argument)]}
            case Tensor() if id(argument) in self.paths:
                return {"tensor": self.paths[id(argument)]}
            case Tensor():
                raise TypeError("a tensor that no module returned, and that is not the model's")
            case None | bool() | str():
                return argument
            case int():
                is_of_batch = argument and argument % BATCH == 0
                return {"batch": argument // BATCH} if is_of_batch else argument
            case float():
                return float(argument) if math.isfinite(argument) else {"float": str(argument)}
            case torch.device():
                return {"device": None}
            case list():
                return [self.encoded(each) for each in argument]
            case tuple():
                return {"tuple": self.encoded(list(argument))}
            case slice():
                return {"slice": self.encoded([argument.start, argument.stop, argument.step])}
            case dict():
                return {"dict": self.encoded([list(item) for item in argument.items()])}
            case _ if NAMED.get(str(argument)) is argument:
                return {"named": str(argument)}
        raise TypeError(f"a {type(argument).__name__}, which is neither a tensor nor a plain value")


def _flattens(call: Call) -> bool:
    return bool(
        call.inputs[0].ndim > 2 == call.output.ndim
        and len(call.output) == len(call.inputs[0]) == BATCH
    )


def is_encodable(calls: list[Call], given: list[Tensor], paths: dict[int, str]) -> bool:
    """Return whether a program could make these calls, from the tensors `given`."""
    encoder = Encoder(torch.empty(0), paths | dict.fromkeys(map(id, given), ""))
    try:
        for call in calls:
            if call.fault:
                return False
            encoder.add(call)
    except CannotCut:
        return False
    return True
