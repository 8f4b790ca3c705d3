"""The names that the app files of version 0.1.0 use. `fade new` copied those into users' folders.

Nothing else imports this.
"""

import sys
from types import SimpleNamespace

from fade_flower.node import evaluate, hosting, plain, train
from fade_flower.server import admission, roster, rounds, serving
from fade_flower.settings import Settings
from fade_flower.strategies import ModularStrategy
from fade_flower.wire import messages

__all__ = ["node", "rounds"]

node = SimpleNamespace(train=lambda *given: train.train(*given[:3]))
_MODULES = {
    "admission": admission,
    "exams": SimpleNamespace(examine=evaluate.evaluate_model),
    "hosting": hosting,
    "messages": SimpleNamespace(
        **vars(messages), Exam=messages.EvalRequest, Order=messages.TrainRequest
    ),
    "plain": plain,
    "roster": roster,
    "serving": serving,
}
_ATTRIBUTES = {
    (hosting.Host, "hello"): hosting.Host.node_info,
    (roster.Roster, "watcher"): property(fset=lambda self, hook: setattr(self, "hook", hook)),
    (ModularStrategy, "examiner"): property(lambda self: self.evaluator),
    (Settings, "is_self_supervised"): property(lambda self: not self.task.reads_labels),
}
for _name, _module in _MODULES.items():
    sys.modules[f"{__name__}.{_name}"] = _module  # type: ignore[assignment]
for (_owner, _name), _value in _ATTRIBUTES.items():
    setattr(_owner, _name, _value)
