"""The ClientApp. The same one runs on a simulated node and on a device."""

# As shipped, this code has the digest 340ef3aa8112090f23f0. Runs record any other as your own.

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fade_flower.energy.meter import metered
from fade_flower.errors import FadeError
from fade_flower.node import train as node_train
from fade_flower.node.evaluate import evaluate_model
from fade_flower.node.hosting import Host
from fade_flower.node.plain import train_whole
from fade_flower.privacy import masking
from fade_flower.wire.messages import HEADER, EvalRequest, TrainRequest, pack, read_header

app = ClientApp(mods=[metered])


@app.query()
def query(message: Message, context: Context) -> Message:
    return Message(pack(Host.of(context).node_info()), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    if masking.is_secure(message):
        return masking.serve_stage(message, context, train_request)
    if HEADER not in message.content:
        return Message(train_whole(context, message.content), reply_to=message)
    if read_header(message.content, TrainRequest).settings.hidden_by:
        raise FadeError("This run hides its updates, so none leaves in the clear.")
    return Message(train_request(context, message.content), reply_to=message)


def train_request(context: Context, content: RecordDict) -> RecordDict:
    return node_train.train(Host.of(context), read_header(content, TrainRequest), content)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    request = read_header(message.content, EvalRequest)
    return Message(evaluate_model(Host.of(context), request, message.content), reply_to=message)
