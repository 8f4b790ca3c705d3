"""Some layers of any model, which run in order and keep the model's own names."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from torch import Tensor, nn

from fade_flower.core.models.program import Layer, module_at


class Graph(nn.Sequential):
    """Runs some layers in order.

    Its items are layers. Its children are those modules of the model that the layers hold.

    An item or a slice is a Graph as well, which shares its modules and tensors with this one.
    """

    def __init__(self, pieces: Iterable[tuple[Layer, nn.Module]]) -> None:
        """Join these layers, each of which comes with a model to take its modules from."""
        super().__init__()
        self._layers: list[Layer] = []
        for layer, model in pieces:
            self._layers.append(layer)
            for path in layer.holds:
                self._take(model, path)

    def _take(self, model: nn.Module, path: str) -> None:
        *parents, name = path.split(".")
        holder: nn.Module = self
        for parent in parents:
            if parent not in holder._modules:
                holder._modules[parent] = nn.Module()
            holder, model = module_at(holder, parent), module_at(model, parent)
        if name in model._modules:
            holder._modules[name] = model._modules[name]
        elif name in model._parameters:
            holder._parameters[name] = model._parameters[name]
        else:
            is_saved = name not in model._non_persistent_buffers_set
            holder.register_buffer(name, model._buffers[name], persistent=is_saved)

    def forward(self, input: Tensor) -> Tensor:
        for layer in self._layers:
            input = layer.program(training=self.training).run(self, input)
        return input

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator["Graph"]:
        return (self[place] for place in range(len(self)))

    def __getitem__(self, chosen: int | slice) -> "Graph":
        return self._of(
            self._layers[chosen] if isinstance(chosen, slice) else [self._layers[chosen]]
        )

    def _of(self, layers: list[Layer]) -> "Graph":
        graph = Graph((layer, self) for layer in layers)
        graph.training = self.training
        return graph

    @property
    def name(self) -> str:
        """Return the name of its first layer."""
        return self._layers[0].name

    @property
    def holds(self) -> list[str]:
        return [path for layer in self._layers for path in layer.holds]

    @property
    def calls(self) -> set[str]:
        return {step.call for layer in self._layers for step in layer.in_eval.steps}

    def pieces(self) -> list[tuple[Layer, nn.Module]]:
        return [(layer, self) for layer in self._layers]

    def rewritten(self, rewrite: Callable[[nn.Sequential], nn.Module]) -> "Graph":
        """Return the graph with another module in the place of each chain of modules."""
        graph = self[:]
        for place, layer in enumerate(self._layers):
            in_eval, chains = layer.in_eval.chained
            in_training, more = layer.in_training.chained if layer.in_training else (None, {})
            for name, paths in (chains | more).items():
                chain = nn.Sequential(*(module_at(self, path) for path in paths))
                graph._modules[name] = rewrite(chain)
            holds = (*layer.holds, *(chains | more))
            graph._layers[place] = replace(
                layer, holds=holds, in_eval=in_eval, in_training=in_training
            )
        return graph


def joined(models: Iterable[nn.Sequential]) -> Graph:
    """Join the models, one after the other.

    Each child of a plain nn.Sequential, such as a head, is a layer.
    """
    pieces = []
    for model in models:
        if isinstance(model, Graph):
            pieces += model.pieces()
        else:
            pieces += [(Layer.calling(name), model) for name in model._modules]
    return Graph(pieces)
