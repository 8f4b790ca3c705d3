"""The ClientApp. The same one runs on a simulated node and on a device."""

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fade_flower.energy.meter import metered
from fade_flower.errors import FadeError
from fade_flower.node import train as node_train
from fade_flower.node.evaluate import examine
from fade_flower.node.hosting import Host
from fade_flower.node.plain import train_whole
from fade_flower.privacy import masking
from fade_flower.wire.messages import HEADER, Exam, Order, pack, read_header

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
    return node_train.train(Host.of(context), read_header(content, Order), content)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    exam = read_header(message.content, Exam)
    return Message(examine(Host.of(context), exam, message.content), reply_to=message)
