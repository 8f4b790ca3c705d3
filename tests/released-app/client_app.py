"""The ClientApp. The same one runs on a simulated node and on a device."""

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fade_flower.energy.meter import metered
from fade_flower.errors import FadeError
from fade_flower.federation import node
from fade_flower.federation.exams import examine
from fade_flower.federation.hosting import Host
from fade_flower.federation.messages import HEADER, Exam, Order, pack, read_header
from fade_flower.federation.plain import train_whole
from fade_flower.mkd.client import ByolTrainer
from fade_flower.privacy import masking
from fade_flower.training.local import Trainer

app = ClientApp(mods=[metered])


@app.query()
def query(message: Message, context: Context) -> Message:
    return Message(pack(Host.of(context).hello()), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    if masking.is_secure(message):
        return masking.serve_stage(message, context, train_order)
    if HEADER not in message.content:
        return Message(train_whole(context, message.content), reply_to=message)
    if read_header(message.content, Order).settings.secure_aggregation:
        raise FadeError("secure-aggregation is on, so no update leaves unmasked.")
    return Message(train_order(context, message.content), reply_to=message)


def train_order(context: Context, content: RecordDict) -> RecordDict:
    order = read_header(content, Order)
    trainer = ByolTrainer if order.settings.is_self_supervised else Trainer
    return node.train(Host.of(context), order, content, trainer)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    exam = read_header(message.content, Exam)
    return Message(examine(Host.of(context), exam, message.content), reply_to=message)
